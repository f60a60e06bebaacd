"""Run the `fxfix` command in a process of its own."""

import os
import subprocess
import sys

from cann import write
from support import ROOT

NO_TORCH = {"torch": "raise ImportError('libtorch_cpu.so: cannot open shared object file')"}
CRASHING_TORCH = {"torch": "import os; os.kill(os.getpid(), 9)"}


def fxfix_command(*arguments, packages=(), folder=None, stdin=b"", **variables):
    """`packages` maps names to the code of packages that are put first on the path, in `folder`."""
    for name in packages:
        write(folder / "packages" / name / "__init__.py", packages[name])
    path = [str(folder / "packages")] if packages else []
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([*path, str(ROOT)]), **variables}
    command = [sys.executable, "-m", "fxfix", *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, env=environment)
    assert b"Traceback" not in done.stderr, done.stderr.decode()
    return done.returncode, done.stdout.decode(), done.stderr.decode()
