"""Call a function in a process of its own, where a crash or a hang is a result and not the end."""

import contextlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fxfix.errors import Error, first_line
from fxfix.text import decode

# Keeps `import torch` from importing torch_npu, which fails without CANN.
WITHOUT_NPU = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
_START = (
    "import importlib, json, sys; sys.path[:], module, name, arguments, answer = json.loads(sys.argv[1]);"
    f"from {__name__} import _answer;"
    "_answer(lambda *given: getattr(importlib.import_module(module), name)(*given), arguments, answer)"
)


class NoAnswer(Error):
    """The process raised an error, crashed or hung. `outcome` says which."""

    def __init__(self, outcome: str, detail: str) -> None:
        super().__init__(detail)
        self.outcome = outcome


def call_fresh(function: str, arguments: Sequence[Any], timeout: float, variables: Mapping[str, str] = {}) -> Any:
    """Call `module:name` in a new interpreter. Arguments and result travel as JSON."""
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "output").open("wb") as output:
        order = [list(map(str, sys.path)), *function.split(":"), arguments, str(Path(scratch, "answer"))]
        process = subprocess.Popen(
            [sys.executable, "-c", _START, json.dumps(order)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={**os.environ, **variables},
            start_new_session=True,
        )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(timeout)
            return _result(Path(scratch), process.returncode, timeout)
        finally:
            if process.returncode is None:
                _end_helpers(process.pid)
                process.kill()
                process.wait()


def call_forked(function: Callable[..., Any], arguments: Sequence[Any], timeout: float) -> Any:
    """As `call_fresh`, in a copy of this process, which saves importing torch. Not for one that has opened a device."""

    def start() -> None:
        os.setsid()
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
        _answer(function, arguments, str(Path(scratch, "answer")))

    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "output").open("wb") as output:
        process = multiprocessing.get_context("fork").Process(target=start)
        process.start()
        try:
            process.join(timeout)
            return _result(Path(scratch), process.exitcode, timeout)
        finally:
            if process.exitcode is None and process.pid:
                _end_helpers(process.pid)
                process.kill()
                process.join()


def _end_helpers(leader: int) -> None:
    """CANN's compiler starts workers of its own, in the session that was made for this call."""
    with contextlib.suppress(ProcessLookupError, AttributeError):  # it is gone already, or this is Windows
        os.killpg(leader, signal.SIGKILL)


def _answer(function: Callable[..., Any], arguments: Sequence[Any], path: str) -> None:
    try:
        answer = {"result": function(*arguments)}
    except Exception as error:
        traceback.print_exc()
        cause = error.__cause__  # torch hides why torch_npu did not load behind an error of its own
        because = f" ({first_line(cause)})" if cause and first_line(cause) not in str(error) else ""
        answer = {"error": f"{type(error).__name__}: {first_line(error)}{because}"}
    staged = Path(f"{path}.part")
    staged.write_text(json.dumps(answer), "utf-8")
    staged.rename(path)


def _result(scratch: Path, status: int | None, timeout: float) -> Any:
    if (scratch / "answer").exists():  # whatever happened afterwards, as the process shut down
        answer = json.loads((scratch / "answer").read_text("utf-8"))
        if "error" in answer:
            raise NoAnswer("error", answer["error"])
        return answer["result"]
    if status is None:
        raise NoAnswer("timeout", f"no answer within {timeout:g} s")
    ending = f"killed by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exit code {status}"
    last = decode((scratch / "output").read_bytes()[-2000:]).strip().splitlines()[-1:]
    raise NoAnswer("crash", ": ".join([ending, *(line.strip()[:300] for line in last)]))
