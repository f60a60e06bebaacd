"""Find a CANN installation and read its versions from its files."""

import os
from dataclasses import dataclass
from pathlib import Path

_DEFAULT_ROOTS = ("/usr/local/Ascend/cann", "/usr/local/Ascend/ascend-toolkit/latest")


@dataclass(frozen=True)
class Installation:
    root: Path
    toolkit_version: str | None
    operators_version: str | None
    chip: str | None


def read_settings(path: Path) -> dict[str, str]:
    """The `key=value` lines of one of CANN's files, with keys in lower case. A missing file has none."""
    if not path.is_file():
        return {}
    settings: dict[str, str] = {}
    for line in path.read_text(encoding="utf-8-sig", errors="replace").splitlines():
        key, equals, value = line.partition("=")
        if equals:
            settings.setdefault(key.strip().lower(), value.strip().strip("\"'"))
    return settings


def find_installation() -> Installation | None:
    """The installation that CANN's environment variables name, or else the one in a standard place."""
    named = [os.environ.get("ASCEND_HOME_PATH"), os.environ.get("ASCEND_TOOLKIT_HOME")]
    if operators := os.environ.get("ASCEND_OPP_PATH"):
        named.append(str(Path(operators).parent))
    roots = [Path(root) for root in (*named, *_DEFAULT_ROOTS) if root and Path(root).is_dir()]
    if not roots:
        return None
    root = roots[0]
    toolkit = (
        _version_in(root, "ascend_toolkit_install.info", "*-linux/ascend_toolkit_install.info")
        or _running_version(root)
        or _version_in(root, "share/info/runtime/version.info", "share/info/*/version.info")
    )
    operators = _version_in(root, "*-linux/ascend_ops_install.info", "share/info/ops[-_]*/version.info")
    return Installation(root, toolkit, operators, os.environ.get("SOC_VERSION"))


def _version_in(root: Path, *patterns: str) -> str | None:
    files = (path for pattern in patterns for path in sorted(root.glob(pattern)))
    return next(filter(None, (read_settings(path).get("version") for path in files)), None)


def _running_version(root: Path) -> str | None:
    """From `[8.3.0.2.220:8.3.RC2]`: the public version follows the colon, and the inner one can mislead."""
    value = read_settings(root / "version.cfg").get("toolkit_running_version", "")
    return value.rpartition(":")[2].strip("[] ") or None
