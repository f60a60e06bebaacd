"""Find or fetch the Python files of the torch_npu wheel that matches the installed torch.

They are unpacked beside the environment, never into it: with torch_npu installed and no CANN, `import torch` fails.
"""

import hashlib
import importlib.metadata
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

from fxfix.errors import CompilerUnavailable

LOCATION_VARIABLE = "TORCH_NPU_DIR"
_TORCHAIR = Path("torch_npu", "dynamo", "torchair")
# Only Python files are used, and those are the same in every build of a version.
_ANY_BUILD = [
    "--python-version=3.11",
    "--platform=manylinux_2_28_x86_64",
    "--platform=manylinux_2_17_x86_64",
    "--platform=manylinux2014_x86_64",
]
Say = Callable[[str], None]


def torchair_folder(root: Path) -> Path:
    return root / _TORCHAIR


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fxfix"


def torch_version() -> str:
    return re.sub(r"(\d+\.\d+\.\d+).*", r"\1", importlib.metadata.version("torch"))


def find(given: str | os.PathLike[str] | None = None, say: Say = lambda message: None) -> Path | None:
    """The folder that holds `torch_npu/`, without downloading: the given one, an installed one, or the cached one."""
    if given := given or os.environ.get(LOCATION_VARIABLE):
        return _matching(_local(Path(given).expanduser(), say))
    installed = None if "torch_npu" in sys.modules else importlib.util.find_spec("torch_npu")
    candidates = [Path(installed.origin).parent.parent] if installed and installed.origin else []
    candidates.append(cache_folder() / f"torch_npu-{torch_version()}")
    return next((root for root in candidates if torchair_folder(root).is_dir()), None)


def fetch(given: str | os.PathLike[str] | None = None, say: Say = lambda message: None) -> Path:
    """As `find`, but download the wheel with pip if it is not here yet."""
    if found := find(given, say):
        return found
    version = torch_version()
    destination = cache_folder() / f"torch_npu-{version}"
    say(f"Downloading the torch_npu wheel for torch {version}, once, to unpack its Python files into {destination}")
    with tempfile.TemporaryDirectory() as downloads:
        for wanted in (version, f"{version}.*", f"{version.rpartition('.')[0]}.*"):
            command = ["download", "--no-deps", "--only-binary=:all:", *_ANY_BUILD, "-d", downloads]
            pip = subprocess.run(
                [sys.executable, "-m", "pip", *command, f"torch-npu=={wanted}"], capture_output=True, text=True
            )
            if pip.returncode == 0:
                return _unpack(next(Path(downloads).glob("*.whl")), destination)
            if "No matching distribution" not in pip.stderr or "Retrying" in pip.stderr:
                break
    cause = pip.stderr.strip().splitlines()[-1] if pip.stderr.strip() else f"exit code {pip.returncode}"
    raise CompilerUnavailable(
        f"Could not download a torch_npu wheel for torch {version} (pip: {cause}). Check the network, install a torch "
        f"that has one (2.6 to 2.14), or name a local wheel or folder with --torch-npu or {LOCATION_VARIABLE}."
    )


def _local(path: Path, say: Say) -> Path:
    if path.is_file():
        destination = cache_folder() / f"{path.stem}-{hashlib.sha256(path.read_bytes()).hexdigest()[:12]}"
        if not destination.is_dir():
            say(f"Unpacking the Python files of {path} into {destination}")
            _unpack(path, destination)
        return destination
    for root in (path, path.parent):
        if torchair_folder(root).is_dir():
            return root
    problem = f"does not hold {_TORCHAIR}" if path.exists() else "does not exist"
    raise CompilerUnavailable(f"{path} {problem}. Give a torch_npu wheel, or a folder that one was unpacked into.")


def _matching(root: Path) -> Path:
    stamp = root / "torch_npu" / "version.py"
    found = re.search(r"__version__\s*=\s*['\"](\d+\.\d+)", stamp.read_text("utf-8")) if stamp.is_file() else None
    if found and not torch_version().startswith(f"{found[1]}."):
        raise CompilerUnavailable(f"{root} holds torch_npu {found[1]}, which does not match torch {torch_version()}.")
    return root


def _unpack(wheel: Path, destination: Path) -> Path:
    """Unpack whole or not at all, so that an interrupted run, or two at once, leave a sound cache."""
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(wheel) as archive, tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
            staged = Path(scratch, "wheel")
            archive.extractall(staged, [n for n in archive.namelist() if not re.search(r"\.(so[.\d]*|a|h|hpp)$", n)])
            if not torchair_folder(staged).is_dir():
                raise CompilerUnavailable(f"{wheel} is not a torch_npu wheel: it does not hold {_TORCHAIR}.")
            staged.rename(destination)
    except (OSError, zipfile.BadZipFile) as error:
        if not torchair_folder(destination).is_dir():  # else another process got there first
            raise CompilerUnavailable(f"Could not unpack {wheel} into {destination}: {error}.") from error
    return destination
