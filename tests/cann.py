"""Build a CANN tree with vendor packages, from real shared objects."""

import functools
import platform
import subprocess
import tempfile
from pathlib import Path

ARCH = platform.machine()
PROTO = f"op_proto/lib/linux/{ARCH}/libcust_opsproto_rt2.0.so"
TILING = f"op_impl/ai_core/tbe/op_tiling/lib/linux/{ARCH}/libcust_opmaster_rt2.0.so"
API = "op_api/lib/libcust_opapi.so"
SYMBOL = "_ZNK16platform_ascendc15PlatformAscendC13GetCoreNumAivEv"
SOUND = "#include <stdio.h>\nint infer(void) { return puts(__func__); }\n"
BROKEN = f"int {SYMBOL}(void); int infer(void) {{ return {SYMBOL}(); }}\n"
PROVIDER = f"int {SYMBOL}(void) {{ return 48; }}\n"
VARIABLES = ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME", "ASCEND_OPP_PATH", "ASCEND_CUSTOM_OPP_PATH", "SOC_VERSION")


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@functools.cache
def compiled(source, *flags):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "library.so")
        command = ["gcc", "-shared", "-fPIC", "-o", output, "-x", "c", "-", "-x", "none", "-Wl,--no-as-needed", *flags]
        subprocess.run(command, input=source, text=True, check=True)
        return output.read_bytes()


def build(path, source, *flags):
    return write(path, compiled(source, *map(str, flags)))


def forget_cann(monkeypatch):
    monkeypatch.setattr("fxfix.installation.DEFAULT_ROOTS", ())
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)


class Cann:
    def __init__(self, root, monkeypatch):
        self.root, self.opp, self.listed = root, root / "opp", []
        self.config = self.opp / "vendors" / "config.ini"
        write(self.opp / "scene.info", f"os=linux\nos_version=\narch={ARCH}\n")
        forget_cann(monkeypatch)
        monkeypatch.setenv("ASCEND_HOME_PATH", str(root))
        monkeypatch.setenv("ASCEND_OPP_PATH", str(self.opp))

    def vendor(self, name, source=SOUND, *flags, types=(), listed=True):
        folder = self.opp / "vendors" / name
        build(folder / PROTO, source, *flags)
        if types:
            declare(folder, *types)
        if listed:
            self.listed.append(name)
            write(self.config, f"load_priority={','.join(self.listed)}\n")
        return folder


def declare(folder, *types):
    blocks = (f"REG_OP({name})\n    .INPUT(x, TensorType::ALL())\n    .OP_END_FACTORY_REG({name});\n" for name in types)
    write(folder / "op_proto" / "inc" / "op_proto.h", "".join(blocks))
