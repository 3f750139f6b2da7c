"""Runs the Triton back end in Triton's interpreter where there is no GPU."""

import os
from functools import cache
from importlib.util import find_spec


def switch_on_without_a_gpu():
    """This must come before Triton is imported."""
    if not find_spec("torch"):  # as under the sanitizers
        return
    import torch

    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"


@cache
def speed_up():
    """The interpreter patches its language anew at each call of a helper, which takes most of its
    time. Once for each kernel is enough."""
    from triton.runtime import interpreter

    patch, patched = interpreter._patch_lang, set()
    launch = interpreter.GridExecutor.__call__

    def call_helper(function, *arguments, **keywords):
        if not (home := function.fn.__module__).startswith("forerun.") and home not in patched:
            patched.add(home)
            patch(function.fn)
        return function.rewrite()(*arguments, **keywords)

    def launch_kernel(executor, *arguments, **keywords):
        patched.clear()
        return launch(executor, *arguments, **keywords)

    interpreter.InterpretedFunction.__call__ = call_helper
    interpreter.GridExecutor.__call__ = launch_kernel
