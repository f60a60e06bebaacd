"""One adapter for each compiler: the only code that reaches into torchair, torch_npu or torch._inductor."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fxfix.compilers.adapter import Adapter
    from fxfix.options import Options


def adapter_for(options: "Options", on_npu: bool) -> "Adapter":
    # Imported here: inductor is slow to load, and `wheel` must be importable without torch.
    if options.compiler == "inductor" or (options.compiler == "auto" and not on_npu and options.target is None):
        from fxfix.compilers import inductor

        return inductor.compile_graph if options.compiler == "inductor" else inductor.compile_unchanged
    if options.compiler == "eager" or callable(options.compiler):
        from fxfix.compilers import generic

        return generic.compile_graph
    from fxfix.compilers import torchair

    return torchair.compile_graph
