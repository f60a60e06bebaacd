"""One ATen graph, forward or backward, on its way through fxfix to inductor."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.utils import get_metrics_context
from torch._guards import TracingContext
from torch._inductor import compile_fx as inductor
from torch._inductor import config
from torch._inductor.utils import BoxedBool
from torch._inductor.virtualized import V
from torch.fx import GraphModule, Node

from fxfix.compilers.adapter import Job, boxed
from fxfix.compilers.inductor import routes
from fxfix.compilers.inductor.decompositions import Decompositions, decompose_remaining, parts_of
from fxfix.passes import layout, nodes
from fxfix.passes.protocol import Compiler, Runner
from fxfix.passes.tracing import fake_mode_of, results_of
from fxfix.patterns.fault import INDUCTOR, GeOp


@dataclass(frozen=True)
class Compiled:
    """Inductor's own output, called with separate arguments."""

    code: Any

    def __call__(self, *args: Any) -> Any:
        return self.code(list(args))


def compile_aten(
    job: Job,
    patches: Mapping[str, Any],
    decompositions: Decompositions,
    gm: GraphModule,
    example_inputs: Sequence[Any],
    **settings: Any,
) -> Any:
    """Takes the place of `compile_fx_inner`."""
    decompositions.mark_finished(gm)
    orders = {} if settings.get("is_inference") or settings.get("is_backward") else _saved_orders(gm)
    compiler = InductorCompiler(job, patches, gm, example_inputs, settings)
    events_before = len(job.recorder.report.events)
    runner = job.handler()(gm, example_inputs, compiler)
    whole, compiler.may_be_whole = compiler.whole, False
    if whole is None:
        return boxed(runner)
    if runner is not whole:
        return boxed(_with_traced_strides(runner, orders))
    if len(job.recorder.report.events) == events_before:
        return whole.code
    # AOTAutograd would cache inductor's own object, and a warm start would then have no events to report.
    return _uncacheable(whole.code)


def _uncacheable(code: Any) -> Runner:
    def run(args: list[Any]) -> Any:
        return code(args)  # the same list: inductor empties it to free the inputs early

    vars(run)["_boxed_call"] = True
    return run


def _saved_orders(gm: GraphModule) -> dict[int, list[int]]:
    """The storage order of each dense output whose layout inductor may choose: those saved for the backward graph."""
    visible = gm.graph.find_nodes(op="output")[0].meta.get("user_visible_output_idxs", ())
    values = (nodes.value_of(result) if isinstance(result, Node) else None for result in results_of(gm))
    return {
        index: order
        for index, value in enumerate(values)
        if index not in visible and isinstance(value, torch.Tensor) and value.layout is torch.strided
        if value.dim() > 1 and layout.is_dense_in(value, order := layout.storage_order(value))
    }


def _with_traced_strides(runner: Runner, orders: Mapping[int, list[int]]) -> Runner:
    """The backward graph is compiled for the strides that inductor reported, but `runner` may not stay with inductor.

    So that report is withdrawn, and any output that inductor laid out anew is put back as it was traced.
    """
    context = TracingContext.try_get()
    if context is None or not context.output_strides or not orders:
        return runner
    context.output_strides.clear()

    def run(*args: Any) -> Any:
        results = list(runner(*args))
        for index, order in orders.items():
            if not layout.is_dense_in(results[index], order):
                results[index] = results[index].permute(order).contiguous().permute(layout.inverse(order))
        return results

    return run


class InductorCompiler(Compiler):
    """Compiles AOTAutograd's graph, or pieces and trial graphs made from it, now or while the model runs."""

    builds_graphs = True

    def __init__(
        self,
        job: Job,
        patches: Mapping[str, Any],
        gm: GraphModule,
        example_inputs: Sequence[Any],
        settings: Mapping[str, Any],
    ) -> None:
        super().__init__(frozenset({INDUCTOR}))
        self._job, self._patches, self._gm, self._settings = job, patches, gm, settings
        self._static_inputs = [example_inputs[index] for index in settings.get("static_input_idxs") or ()]
        # Only AOTAutograd's own graph, compiled while AOTAutograd waits, may choose strides and reuse donated inputs.
        self.may_be_whole = not job.options.verify
        self.whole: Compiled | None = None

    def routes_of(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> frozenset[str]:
        return routes.routes_of(op, args, kwargs)

    def lowered(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[GeOp]:
        return parts_of(op, args, kwargs)

    def compile(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Runner:
        is_whole, self.may_be_whole = self.may_be_whole and gm is self._gm, False
        with self._compiling(example_inputs):
            gm = _deep_copy(gm)
            decompose_remaining(gm)
            if not is_whole:
                return Compiled(self._compile_apart(gm, example_inputs))
            self.whole = Compiled(inductor.compile_fx_inner(gm, list(example_inputs), **self._settings))
            return self.whole

    @contextlib.contextmanager
    def _compiling(self, example_inputs: Sequence[Any]) -> Iterator[None]:
        """What `compile_fx` sets up, which is gone by the time the model runs."""
        metrics = get_metrics_context()
        with (
            compile_lock,
            contextlib.nullcontext() if metrics.in_progress() else metrics,
            config.patch(dict(self._patches)),
            V.set_fake_mode(fake_mode_of(example_inputs)),
            enable_python_dispatcher(),
            torch._C._DisableAutocast(),
        ):
            yield

    def _compile_apart(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Any:
        """A graph of which AOTAutograd knows nothing: its outputs keep their strides, and its inputs their values."""
        results = enumerate(results_of(gm))
        visible = [index for index, result in results if isinstance(result, Node)]
        gm.graph.find_nodes(op="output")[0].meta["user_visible_output_idxs"] = visible
        static = [i for i, given in enumerate(example_inputs) if any(given is known for known in self._static_inputs)]
        settings = {**self._settings, "static_input_idxs": static, "is_backward": False}
        if not settings.get("is_inference"):  # captured forward and backward graphs must pair up one to one
            BoxedBool.disable(settings.get("cudagraphs"))
            settings["cudagraphs"] = BoxedBool(False)
        with TracingContext.report_output_strides():
            return inductor.compile_fx_inner(gm, list(example_inputs), **settings)


def _deep_copy(gm: GraphModule) -> GraphModule:
    """Inductor edits the graph that it is given, and the branches inside."""
    copy = nodes.copy_graph(gm)
    for name, branch in list(copy.named_children()):
        if isinstance(branch, GraphModule):
            setattr(copy, name, _deep_copy(branch))
    if hasattr(gm, "_has_frozen_params"):
        copy._has_frozen_params = gm._has_frozen_params
    return copy
