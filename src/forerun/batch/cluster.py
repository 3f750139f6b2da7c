"""Runs a batch on Ray Data (extra `ray`), which does all the scheduling and retrying."""

import json
import logging
import os
import re
import site
import tempfile
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from forerun.api.llm import LLM
from forerun.api.loading import load
from forerun.batch.jobs import Outcome
from forerun.batch.task import Makers, Task
from forerun.common.errors import ForerunError, first_line

_BLOCK_LINES = 16, 128  # a block is what a worker takes at once, and what its death wastes


class _Worker:
    def __init__(self, task: Task, exact: bool) -> None:
        self._task, self._exact = task, exact
        self._llm: LLM | None = None
        self._makers: Makers | None = None

    def __call__(self, block: dict[str, Any]) -> dict[str, list[str]]:
        """Runs a block of lines. The model loads here, where a failure can be sent back."""
        try:
            self._llm = self._llm or load(**self._task.loading)
            self._makers = self._makers or self._task.makers(self._exact)
            results: list[Any] = list(self._task.run(self._llm, block["line"]))
        except ForerunError as error:
            results = [str(error)]
        return {"result": [json.dumps([self._makers, result]) for result in results]}


def run_on_ray(
    address: str,
    task: Task,
    orders: Iterator[str],
    count: int,
    exact: bool,
    require: Callable[[Makers], None],
) -> Generator[tuple[int, Outcome], None, None]:
    """Yields what `Task.run` does, after giving `require` the makers of each outcome."""
    with _connected(address) as ray:
        import pyarrow

        resources, workers = _shares(ray.nodes(), task.loading)
        loading = task.loading_from_anywhere() | {"threads": resources["num_cpus"]}
        size = min(max(count // (4 * workers), _BLOCK_LINES[0]), _BLOCK_LINES[1])
        blocks = iter(lambda: list(islice(orders, size)), [])
        lines = ray.data.from_arrow_refs([ray.put(pyarrow.table({"line": b})) for b in blocks])
        results = lines.map_batches(
            _Worker,
            fn_constructor_args=(replace(task, loading=loading), exact),
            batch_size=None,
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=workers),
            **resources,
        )
        for block in results.iter_batches(batch_size=None, prefetch_batches=0):
            for makers, result in map(json.loads, block["result"]):
                if isinstance(result, str):
                    raise ForerunError(f"on a worker: {result}")
                require(Makers(*makers))
                yield result[0], result[1]


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")  # Ray Data sets off its core's warnings
    if address == "local":
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Ray's switch for loopback only
    import ray.data

    settings = {"include_dashboard": False} if address == "local" else {}
    with _private_home() if address == "local" else nullcontext():
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **settings)
        except (OSError, ValueError, RuntimeError) as error:
            raise ForerunError(f"cannot reach Ray at {address:.100}: {first_line(error)}") from None
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.enable_progress_bars = False
        try:
            yield ray
        except ray.exceptions.RayError as error:
            raise ForerunError(f"Ray failed: {str(error).strip().splitlines()[-1]:.300}") from None
        finally:
            ray.shutdown()


@contextmanager
def _private_home() -> Iterator[None]:
    """Gives Ray a temporary home with a cluster's config, or it would query the clouds' metadata
    addresses. Workers inherit it, so they are told where packages and models really are."""
    from huggingface_hub import constants

    real = str(Path.home())
    places = {name: getattr(constants, name) for name in ("HF_HOME", "HF_HUB_CACHE")}
    with tempfile.TemporaryDirectory(prefix="forerun-ray-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        with suppress(OSError):  # Windows may forbid links, and there HOME is not the home anyway
            Path(home, ".ollama").symlink_to(Path(real, ".ollama"))
        os.environ |= {"HOME": home, "PYTHONUSERBASE": site.getuserbase(), **places}
        try:
            yield
        finally:
            os.environ["HOME"] = real


def _shares(nodes: list[Any], loading: dict[str, Any]) -> tuple[dict[str, int], int]:
    """Returns what a worker reserves, by default a machine or one GPU, and how many fit."""
    machines = [node["Resources"] for node in nodes if node["Alive"]]
    on_cpu = loading.get("backend") == "native" or loading.get("device") == "cpu"
    on_cpu |= loading.get("weights") in ("int8", "int4")
    on_cpu |= _names_a_gguf(loading.get("model", ""))
    gpus = int(not on_cpu and any(machine.get("GPU") for machine in machines))
    places = [
        (int(machine["CPU"]), int(machine.get("GPU", 0)) if gpus else None)
        for machine in machines
        if machine.get("CPU", 0) >= 1 and machine.get("GPU", 0) >= gpus
    ]
    cpus = loading.get("threads") or min((max(1, c // (g or 1)) for c, g in places), default=1)
    workers = sum(min(c // cpus, g or c) for c, g in places)
    if workers < 1:
        raise ForerunError(f"no machine of the cluster has {cpus} CPUs: lower --threads")
    return {"num_cpus": cpus, "num_gpus": gpus}, workers


def _names_a_gguf(model: str) -> bool:
    """Goes by the name, since only the workers need have the model."""
    return os.path.isfile(os.path.expanduser(model)) or bool(re.search(r"(?i)[.-]gguf$|:", model))
