"""Inductor as the passes see it: it compiles a graph for every size if that can be trusted, and else for each."""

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

from fxfix import report
from fxfix.compilers.adapter import Job
from fxfix.compilers.inductor import routes
from fxfix.compilers.inductor.decompositions import decompose_remaining, parts_of
from fxfix.compilers.inductor.generator import Kind, generator_for
from fxfix.compilers.inductor.graphs import copy_with_branches
from fxfix.compilers.inductor.launch import FROZEN_LAUNCH, compile_watched
from fxfix.compilers.inductor.proof import Unproven
from fxfix.compilers.inductor.static import PerSignature
from fxfix.errors import first_line
from fxfix.passes import nodes
from fxfix.passes.numel import Numel, annotate_numels
from fxfix.passes.protocol import Compiler, Runner
from fxfix.passes.symbols import symbols_in
from fxfix.passes.tracing import fake_mode_of, results_of
from fxfix.patterns.fault import INDUCTOR, GeOp
from fxfix.report import Event
from fxfix.target import Target


@dataclass(frozen=True)
class Compiled:
    """Inductor's own output, called with separate arguments."""

    code: Any

    def __call__(self, *args: Any) -> Any:
        return self.code(list(args))


class InductorCompiler(Compiler):
    """Compiles AOTAutograd's graph, or pieces and trial graphs made from it, now or while the model runs."""

    builds_graphs = True

    def __init__(
        self,
        job: Job,
        target: Target,
        patches: Mapping[str, Any],
        gm: GraphModule,
        example_inputs: Sequence[Any],
        settings: Mapping[str, Any],
    ) -> None:
        super().__init__(frozenset({INDUCTOR}))
        self._job, self._target, self._patches, self._gm, self._settings = job, target, patches, gm, settings
        self._static_inputs = [example_inputs[index] for index in settings.get("static_input_idxs") or ()]
        self._reported: list[Event] = []
        # Only AOTAutograd's own graph, compiled while AOTAutograd waits, may choose strides and reuse donated inputs.
        self.may_be_whole = not job.options.verify
        self.whole: Compiled | None = None

    def routes_of(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> frozenset[str]:
        return routes.routes_of(op, args, kwargs)

    def lowered(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[GeOp]:
        return parts_of(op, args, kwargs)

    def compile(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Runner:
        is_whole, self.may_be_whole = self.may_be_whole and gm is self._gm, False
        try:
            compiled = self._compile(gm, example_inputs, is_whole)
        except Exception as error:
            if not isinstance(error, Unproven) and not symbols_in(list(example_inputs)):
                raise
            return self._per_signature(gm, example_inputs, error)
        if is_whole:
            self.whole = compiled
        return compiled

    def _compile(self, gm: GraphModule, example_inputs: Sequence[Any], is_whole: bool = False) -> Compiled:
        with self._compiling(example_inputs):
            gm = copy_with_branches(gm)
            decompose_remaining(gm)
            if is_whole:
                return self._generate(gm, example_inputs, self._settings)
            with TracingContext.report_output_strides():  # to nobody
                return self._generate(gm, example_inputs, self._set_apart(gm, example_inputs))

    def _generate(self, gm: GraphModule, example_inputs: Sequence[Any], settings: Mapping[str, Any]) -> Compiled:
        if annotate_numels(gm) and FROZEN_LAUNCH not in self._job.options.disable:
            values = [nodes.value_of(node) for node in gm.graph.nodes]
            generator = generator_for({tensor.device.type for tensor in nodes.tensors_in(values)})
            if FROZEN_LAUNCH in self._job.options.enable:
                raise Unproven(f"{FROZEN_LAUNCH} is in enable=")
            if generator.kind is not Kind.STOCK:
                code, events = compile_watched(generator, gm, example_inputs, settings)
                self._report(events)
                return Compiled(code)
        return Compiled(inductor.compile_fx_inner(gm, list(example_inputs), **settings))

    def _per_signature(self, gm: GraphModule, example_inputs: Sequence[Any], error: Exception) -> Runner:
        report.logger.debug("The graph is not compiled for every size", exc_info=error)
        with self._compiling(example_inputs):
            gm = copy_with_branches(gm)
            runner = PerSignature(gm, self._compile, self._job, self._target)
            runner.prepare(example_inputs)
        self._report([_static_event(error, annotate_numels(gm), self._job.options.max_signatures)])
        return runner

    def _report(self, events: Sequence[Event]) -> None:
        """A search for a guilty node compiles the same kernels again and again."""
        fresh = [event for event in events if event not in self._reported]
        self._reported += fresh
        for event in fresh:
            self._job.recorder.record(event)

    @contextlib.contextmanager
    def _compiling(self, example_inputs: Sequence[Any]) -> Iterator[None]:
        """What `compile_fx` sets up, which is gone by the time the model runs."""
        with compile_lock:
            metrics = get_metrics_context()
            with (
                contextlib.nullcontext() if metrics.in_progress() else metrics,
                config.patch(dict(self._patches)),
                V.set_fake_mode(fake_mode_of(example_inputs)),
                enable_python_dispatcher(),
                torch._C._DisableAutocast(),
            ):
                yield

    def _set_apart(self, gm: GraphModule, example_inputs: Sequence[Any]) -> dict[str, Any]:
        """Settings for a graph that AOTAutograd does not know: outputs keep their strides, and inputs their values."""
        visible = [index for index, result in enumerate(results_of(gm)) if isinstance(result, Node)]
        gm.graph.find_nodes(op="output")[0].meta["user_visible_output_idxs"] = visible
        static = [i for i, given in enumerate(example_inputs) if any(given is known for known in self._static_inputs)]
        settings = {**self._settings, "static_input_idxs": static, "is_backward": False}
        if not settings.get("is_inference"):  # captured forward and backward graphs must pair up one to one
            BoxedBool.disable(settings.get("cudagraphs"))
            settings["cudagraphs"] = BoxedBool(False)
        return settings


def _static_event(error: Exception, varying: Mapping[Node, Numel], bound: int) -> Event:
    sources = (nodes.source_line(node) for node in varying if node.op != "placeholder")
    fault, source = None, next(filter(None, sources), None)
    if isinstance(error, Unproven):
        fault, source = FROZEN_LAUNCH, error.source or source
        reason = f"its kernels may hold the first input's sizes: {error}"
    else:
        reason = f"code generation for dynamic shapes failed: {first_line(error)}"
    action = f"static_compiles. One static compile for each input signature, up to max_signatures={bound}."
    values = {"numel": " | ".join(list(dict.fromkeys(map(str, varying.values())))[:4])} if varying else {}
    return Event(report.CURED, "inductor graph", reason, action, values, source, fault, "static_compiles")
