"""The cures for `cache_compile` and `dynamo_export`, which ignore a custom backend, through torchair's own hooks."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._guards import TracingContext
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from fxfix import report
from fxfix.compilers import fake_kernels
from fxfix.compilers.torchair import entry as torchair
from fxfix.errors import CompilerUnavailable, OptionError, StrictError
from fxfix.graph import nodes
from fxfix.graph.one_call import graph_of_call
from fxfix.options import Options
from fxfix.passes.constants import prepare_constants_for_ge
from fxfix.passes.ladder import event_for
from fxfix.passes.protocol import Compiler
from fxfix.passes.rewriter import Rewriter
from fxfix.patterns.operators import is_composite
from fxfix.pipeline import Pipeline
from fxfix.report import Recorder, Report
from fxfix.target import Target


class _Hook:
    """Cures a graph in place. Nothing can leave a graph that torchair compiles by itself."""

    def __init__(self, given: dict[str, Any]) -> None:
        for name in ("compiler", "fallback", "verify"):
            if name in given:
                raise OptionError(f"{name}= needs fxfix.backend(): here torchair compiles the whole graph by itself.")
        self.options = Options.parse(given)
        self.config = torchair.config_for("torchair", self.options)
        self._recorder = Recorder()
        fake_kernels.install()

    def cure(self, gm: GraphModule, compiler: Compiler) -> bool:
        target = self.options.target or Target.detect()
        rewriter = Rewriter(gm, compiler, target, self.options)
        rewriter.cure()
        if compiler.refuses_operators:
            rewriter.ask_compiler()
        if stuck := [event for event in rewriter.events if event.kind in (report.OUTSIDE, report.CPU)]:
            raise StrictError(f"These nodes must leave the graph, which needs fxfix.backend().\n{Report(stuck)}")
        Pipeline(self.options, target, self._recorder).publish(rewriter.events)
        return bool(rewriter.events)

    def drop_assertions(self, gm: GraphModule) -> None:
        for node in filter(nodes.is_assertion, nodes.calls(gm.graph)):
            if node.users:  # it passes a token on
                continue
            if "_assert_async" in str(node.target):
                action = "it is dropped; fxfix.backend() would keep it."
                self._recorder.record(event_for(node, report.DEGRADED, "GE cannot run an assertion", action), True)
            gm.graph.erase_node(node)


def torchair_config(compiler_config: Any = None, **options: Any) -> Any:
    """A copy of a `CompilerConfig` that cures each graph: `dynamo_export(..., config=fxfix.torchair_config())`."""
    hook = _Hook({"compiler_config": compiler_config, **options})
    config = torchair.copy_config(hook.config)
    if not hasattr(config, "post_grad_custom_pre_pass"):
        raise CompilerUnavailable(
            "This torchair has no hook for graph passes. For cache_compile, pass "
            "custom_decompositions=fxfix.decompositions(). dynamo_export needs a newer torch_npu."
        )
    users_pass = config.post_grad_custom_pre_pass.value

    def fxfix_cures(gm: GraphModule, example_inputs: Sequence[Any], config: Any) -> None:
        if users_pass:
            users_pass(gm, example_inputs, config)
        hook.drop_assertions(gm)
        hook.cure(gm, torchair.advisor(config))
        prepare_constants_for_ge(gm)
        gm.recompile()

    config.post_grad_custom_pre_pass = fxfix_cures
    return config


def decompositions(**options: Any) -> dict[Any, Callable[..., Any]]:
    """The cures as a table, for any torchair: `cache_compile(..., custom_decompositions=fxfix.decompositions())`.

    A table sees one call at a time. It cannot tell whether a view must stay one, so it leaves views alone.
    """
    hook = _Hook(options)

    def replacement(op: Any, *args: Any, **kwargs: Any) -> Any:
        # The trace knows its tensors by weak references, which the collector would clear along with our graph.
        vars(TracingContext.try_get() or hook).setdefault("fxfix_tensors", []).append((args, kwargs))
        with disable_proxy_modes_tracing():
            gm, inputs = graph_of_call(op, args, kwargs)
            is_changed = hook.cure(gm, torchair.advisor(hook.config))
        return gm(*inputs) if is_changed else NotImplemented

    names = (name.replace("::", ".") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    found = (operator.attrgetter(name if name.count(".") > 1 else f"{name}.default")(torch.ops) for name in names)
    plain = (op for op in found if not (op.is_view or op._schema.is_mutable or is_composite(op)))
    return {op: functools.partial(replacement, op) for op in plain if "Tensor" in str(op._schema).partition("->")[2]}
