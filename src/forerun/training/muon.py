"""The Muon optimiser (Jordan et al., 2024), which learns far more from little data than Adam.

torch has one, but only in bf16, which is very slow on a processor without that type.
"""

from typing import Any

import torch

_MOMENTUM = 0.9
_WEIGHT_DECAY = 0.1
_ITERATIONS = 4
_BLOCK = 320  # rows. Whole matrices would take half of the training's time, and learn as much.
_POLYNOMIAL = 3.4445, -4.7750, 2.0315


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: list[Any], dtype: torch.dtype) -> None:
        super().__init__(matrices, {"lr": 0.0})
        self._dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for matrix in group["params"]:
            if matrix.grad is None:
                continue
            average = self.state[matrix].setdefault("average", torch.zeros_like(matrix))
            average.lerp_(matrix.grad, 1 - _MOMENTUM)
            direction = _orthogonalised(matrix.grad.lerp(average, _MOMENTUM).to(self._dtype))
            matrix.mul_(1 - group["lr"] * _WEIGHT_DECAY)
            # The step is scaled to the size of Adam's, so that the two share a learning rate.
            matrix.add_(direction, alpha=-group["lr"] * 0.2 * max(matrix.shape) ** 0.5)


def _orthogonalised(matrix: torch.Tensor) -> torch.Tensor:
    """Brings every singular value to about 1, by Newton-Schulz iterations, in blocks of rows."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    a, b, c = _POLYNOMIAL
    count = next(n for n in range(max(1, len(matrix) // _BLOCK), 0, -1) if len(matrix) % n == 0)
    blocks = matrix.reshape(count, -1, matrix.shape[1])
    blocks = blocks / blocks.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = blocks @ blocks.mT
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        blocks = torch.baddbmm(blocks, factor, blocks, beta=a)
    return blocks.reshape(matrix.shape)
