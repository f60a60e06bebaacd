"""Run a check in a process of its own."""

import os
import pickle
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import fxfix
from fxfix.errors import Error
from fxfix.tools.check.result import CheckReport


@dataclass(frozen=True)
class Request:
    """The model comes in a `parcel`, with the options, or from the `location` given on the command line."""

    dynamic: bool
    backward: bool
    torch_npu: str | None
    parcel: bytes | None = None
    location: str = ""
    options: dict[str, Any] = field(default_factory=dict)


def run_request(request: Request) -> CheckReport:
    search_path = [*(entry or os.getcwd() for entry in sys.path), str(Path(fxfix.__file__).parent.parent)]
    environment = os.environ | {
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",  # an installed torch_npu with no CANN would break `import torch`
        "PYTHONPATH": os.pathsep.join(search_path),
        "PYTHONUTF8": "1",  # torchair reads its own files in the locale's encoding
        "PYTHONIOENCODING": "utf-8:backslashreplace",
    }
    with tempfile.TemporaryDirectory(prefix="fxfix-") as folder:
        asked, answered = Path(folder, "request"), Path(folder, "answer")
        asked.write_bytes(pickle.dumps(request))
        command = [sys.executable, "-u", "-m", "fxfix.tools.check.worker", str(asked), str(answered)]
        # All that it prints is progress, or the model's own chatter. Neither belongs in the report.
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as worker:
            assert worker.stdout
            try:
                for line in worker.stdout:
                    print(line.decode(errors="replace"), end="", file=sys.stderr, flush=True)
            except BaseException:
                worker.kill()
                raise
        if not answered.exists():
            raise Error(f"The checking process ended with status {worker.returncode} before it had an answer.")
        answer: CheckReport | Error = pickle.loads(answered.read_bytes())
    if isinstance(answer, Error):
        raise answer
    return answer
