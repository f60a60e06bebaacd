"""Take one ATen graph from AOTAutograd, and hand back something that it can run, and cache only if that is safe."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._guards import TracingContext
from torch.fx import GraphModule, Node

from fxfix.compilers.adapter import Job, boxed
from fxfix.compilers.inductor.compiler import InductorCompiler
from fxfix.compilers.inductor.decompositions import Decompositions
from fxfix.graph import layout, meta, nodes
from fxfix.graph.tracing import results_of
from fxfix.passes.protocol import Runner
from fxfix.target import Target


def compile_aten(
    job: Job,
    target: Target,
    patches: Mapping[str, Any],
    decompositions: Decompositions,
    gm: GraphModule,
    example_inputs: Sequence[Any],
    **settings: Any,
) -> Any:
    """Takes the place of `compile_fx_inner`."""
    decompositions.mark_finished(gm)
    settings.pop("get_decomp_fn", None)  # our table has done its work, and inductor cannot make a cache key of it
    orders = {} if settings.get("is_inference") or settings.get("is_backward") else _saved_orders(gm)
    compiler = InductorCompiler(job, target, patches, gm, example_inputs, settings)
    events_before = job.recorder.total
    runner = job.handler()(gm, example_inputs, compiler)
    whole, compiler.may_be_whole = compiler.whole, False
    if whole is None:
        return boxed(runner)
    if runner is not whole:
        return boxed(_with_traced_strides(runner, orders))
    if job.recorder.total == events_before:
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
    visible = gm.graph.find_nodes(op="output")[0].meta.get(meta.VISIBLE, ())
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
