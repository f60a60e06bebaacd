"""One adapter for each compiler: the only code that reaches into torchair, torch_npu or torch._inductor."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fxfix.compilers.adapter import Adapter
    from fxfix.options import Options
    from fxfix.passes.protocol import Compiler
    from fxfix.report import Recorder


def adapter_for(options: "Options", on_npu: bool) -> "Adapter":
    # Imported here: inductor is slow to load, and `takeover` is imported amid `import torch`.
    if options.compiler == "inductor" or (options.compiler == "auto" and not on_npu and options.target is None):
        from fxfix.compilers import inductor

        return inductor.compile_graph if options.compiler == "inductor" else inductor.compile_unchanged
    if options.compiler == "eager" or callable(options.compiler):
        from fxfix.compilers import generic

        return generic.compile_graph
    from fxfix.compilers.torchair import entry as torchair

    return torchair.compile_graph


def advisor_for(options: "Options", recorder: "Recorder") -> "Compiler":
    """What is known of a compiler that is not going to be called."""
    from fxfix.compilers.torchair import entry as torchair
    from fxfix.passes.protocol import Compiler
    from fxfix.patterns.fault import ACLNN, GE, INDUCTOR
    from fxfix.simulator import front_end

    if options.compiler != "torchair":
        routes = {"eager": {ACLNN}, "npugraph_ex": {ACLNN}, "inductor": {INDUCTOR, ACLNN}}
        return Compiler(frozenset(routes.get(str(options.compiler), {GE, ACLNN})))
    config = torchair.config_for("torchair", options)
    if front_end.is_offline():
        recorder.note("Nothing ran on an NPU: torchair's real converters were asked about each node.")
    return torchair.advisor(config, options)
