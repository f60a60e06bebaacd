"""What every adapter is given, and the pieces that they share."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from fxfix.errors import CompilerUnavailable
from fxfix.options import Options
from fxfix.passes.protocol import GraphHandler, Runner
from fxfix.report import Recorder


@dataclass(frozen=True)
class Job:
    options: Options
    settings: Mapping[str, Any]  # `mode` and `options`, where torch.compile was given them
    recorder: Recorder
    handler: Callable[[], GraphHandler]


# Takes dynamo's graph through AOTAutograd, and gives each ATen graph to the job's handler.
Adapter = Callable[[GraphModule, Sequence[Any], Job], Runner]
_hook_lock = threading.RLock()


def private(owner: Any, name: str) -> Any:
    """A private attribute of a compiler, or a clear error if it has moved."""
    if not hasattr(owner, name):
        where = getattr(owner, "__name__", type(owner).__name__)
        raise CompilerUnavailable(f"fxfix needs {where}.{name}, which this version does not have. Try a newer fxfix.")
    return getattr(owner, name)


@contextlib.contextmanager
def hooked(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replace a private function for this thread, within the block. It gets the original as its first argument."""
    with _hook_lock:
        original, thread, inherited = private(owner, name), threading.get_ident(), name not in vars(owner)

        def dispatch(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return original(*args, **kwargs)
            return replacement(original, *args, **kwargs)

        setattr(owner, name, dispatch)
        try:
            yield
        finally:
            if inherited:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


def boxed(runner: Runner) -> Runner:
    """AOTAutograd's calling convention: one list of arguments."""

    def run(args: list[Any]) -> Any:
        return runner(*args)

    vars(run)["_boxed_call"] = True
    return run


def unboxed(compiled: Any) -> Runner:
    runner: Runner = (lambda *args: compiled(list(args))) if getattr(compiled, "_boxed_call", False) else compiled
    return runner
