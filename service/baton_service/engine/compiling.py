"""torch.compile for a CPU, and CUDA graphs for a GPU.

On a CPU each stage is compiled with the batch size and the prompt length symbolic, because a compilation per shape
would take far longer than a start may. On a GPU the whole chunk is captured once per static shape.
"""

import os
import shutil
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.fx.experimental import _config as tracing
from torch.utils._pytree import tree_leaves

from baton_service.errors import SetupError


def _inputs_only(guards: list[Any]) -> list[bool]:
    """Neither weights nor code change once loaded, and checking both would cost a fifth of a small model's step."""
    outside_modules = torch.compiler.skip_guard_on_all_nn_modules_unsafe(guards)
    return [kept and guard.guard_type in _SIZE_GUARDS for guard, kept in zip(guards, outside_modules, strict=True)]


_SIZE_GUARDS = ("TENSOR_MATCH", "SHAPE_ENV")
_INDUCTOR_OPTIONS = {
    # A CPU has no graph replay to hide Python between kernels. This also builds two files a graph instead of dozens.
    "cpp_wrapper": True,
    "cpp_wrapper_build_separate": True,
    # Or else every start would compile the steps again. The cache's key covers a loop's body, as a test checks.
    "unsafe_marked_cacheable_functions": {"torch.ops.higher_order.while_loop": "1"},
}


def compile_stage[Result](
    stage: Callable[..., Result], free_axes: tuple[int, ...], backend: Any
) -> Callable[..., Result]:
    """`free_axes` says, for each argument, how many leading axes of its tensors change between calls."""
    tracing.use_duck_shape = False  # or sizes that are equal by chance would cost a second compilation
    # torch.compile treats a size of 1 as a constant, so a batch of one gets a graph of its own.
    # So does each number of cameras.
    graphs: dict[tuple[bool, int], Callable[..., Result]] = {}

    def run(*arguments: Any) -> Result:
        kind = (len(arguments[0]) == 1, arguments[0].shape[1])
        if kind not in graphs:
            for argument, count in zip(arguments, free_axes, strict=True):
                for tensor in tree_leaves(argument):
                    torch._dynamo.maybe_mark_dynamic(tensor, list(range(count)))
            # A new dict each time: torch.compile takes the filter out of it.
            options: dict[str, Any] = {"guard_filter_fn": _inputs_only, **_INDUCTOR_OPTIONS}
            whole = _private_copy(stage)
            graphs[kind] = torch.compile(whole, fullgraph=True, dynamic=False, backend=backend, options=options)
        return graphs[kind](*arguments)

    return run


def _private_copy[Result](stage: Callable[..., Result]) -> Callable[..., Result]:
    """torch.compile files graphs by code object, and without weight guards would give one model another's."""

    def call(*arguments: Any) -> Result:
        return stage(*arguments)

    call.__code__ = call.__code__.replace()
    return call


def require_toolchain() -> None:
    if not shutil.which(os.environ.get("CXX", "g++")):
        raise SetupError(
            "compiling needs a C++ compiler: `apt install g++` (or `dnf install gcc-c++`), or pass --no-compile"
        )
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise SetupError("compiling needs Python's headers: `apt install python3.12-dev`, or pass --no-compile")


def capture[Result](run: Callable[[], Result], pool: Any) -> Callable[[], Result]:
    """`run` must be warm and read only fixed buffers. Graphs of one pool overwrite each other's output."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
        output = run()

    def replay() -> Result:
        graph.replay()
        return output

    return replay
