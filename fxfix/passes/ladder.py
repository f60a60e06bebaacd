"""The ladder: each node stays as it is, is cured, is decomposed, leaves the graph, or goes to the CPU."""

import dataclasses
import operator
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.fx.node import map_arg

from fxfix import report
from fxfix.errors import CureError, first_line
from fxfix.graph import nodes
from fxfix.graph.nodes import Place
from fxfix.graph.tracing import results_of, splice, trace
from fxfix.graph.uses import must_stay_a_view, used_outputs
from fxfix.passes.decompose import decompose
from fxfix.passes.protocol import Compiler
from fxfix.patterns.arguments import as_call, by_name, call_by_name, describe_arguments, signature
from fxfix.patterns.fault import ACLNN, Call, Cure, Decline, Fault, Trigger, names_matching, operator_name
from fxfix.patterns.selection import Selection
from fxfix.report import Event
from fxfix.target import Target

MAX_STEPS = 12  # replacements within replacements
REQUESTED = "it is listed in fallback="
_EAGER = frozenset({ACLNN})
_SETTLED = "fxfix_settled"


@dataclass(frozen=True)
class _Lineage:
    """How a node came to be."""

    calls: tuple[Hashable, ...] = ()  # those that it replaces, outermost first
    faults: frozenset[str] = frozenset()
    outside: bool = False


@dataclass(frozen=True)
class _Outcome:
    place: Place
    kind: str | None = None  # None: nothing worth an event
    reason: str = ""
    action: str = ""
    replacement: GraphModule | None = None
    fault: str | None = None
    cure: str | None = None
    further: tuple[str, ...] = ()  # the faults that the replacement met in its turn


class Ladder:
    """Rewrites one graph in place. Nodes with equal arguments share one decision."""

    def __init__(
        self, gm: GraphModule, compiler: Compiler, target: Target, selection: Selection, fallback: Collection[str] = ()
    ) -> None:
        self.gm, self._compiler, self._target, self._selection = gm, compiler, target, selection
        self._fallback = frozenset(fallback)
        self._has_npu = any(nodes.is_on_npu(node.meta.get("val")) for node in gm.graph.nodes)
        self._decisions: dict[Hashable, _Outcome | None] = {}

    def climb(self, ask: bool) -> list[Event]:
        """Settle every node. Without `ask`, PyTorch's own operators are assumed to convert."""
        events = []
        for node in nodes.calls(self.gm.graph):
            if not node.meta.get(_SETTLED):
                events += self._apply(node, self._decide(node, _Lineage(), ask))
        return events

    def move_outside(self, node: Node, reason: str) -> list[Event]:
        """Take a node out of the graph, for a reason found elsewhere."""
        return self._apply(node, self._leave(node, self._call(node, _Lineage()), _Lineage(), reason))

    def optional_cures(self) -> list[Event]:
        """An event for each node with a fault that is cured only on request."""
        events = []
        for node in nodes.calls(self.gm.graph):
            for fault in self._selection.concerning(node.target):
                if self._selection.is_wanted(fault) or self._is_left_alone(node):
                    continue
                call = self._call(node, _Lineage())
                if fault.in_scope(self._target, call.routes) and self._holds(fault, call):
                    action = f'left as it is; enable=["{fault.name}"] cures it'
                    events.append(event_for(node, report.NOTED, fault.reason, action, fault.name))
        return events

    def _apply(self, node: Node, outcome: _Outcome | None) -> list[Event]:
        if outcome is None:
            return []
        events = []
        if outcome.kind:
            action = outcome.action + (f" Then cured {', '.join(outcome.further)}." if outcome.further else "")
            event = event_for(node, outcome.kind, outcome.reason, action, outcome.fault)
            events.append(dataclasses.replace(event, cure=outcome.cure))
        _carry_out(self.gm, node, outcome)
        return events

    def _is_left_alone(self, node: Node) -> bool:
        """A node that has no tensor on the chip meets none of the chip's faults."""
        if nodes.is_size_arithmetic(node) or nodes.is_assertion(node):
            return True
        return self._has_npu and not nodes.is_on_npu([nodes.value_of(n) for n in (node, *node.all_input_nodes)])

    def _call(self, node: Node, lineage: _Lineage) -> Call:
        op, (args, kwargs), compiler = node.target, nodes.values_of(node), self._compiler

        def lowered(**changes: Any) -> Any:
            changed = as_call(op, by_name(op, args, kwargs) | changes) if changes else (args, kwargs)
            return compiler.lowered(op, *changed)

        routes = _EAGER if lineage.outside else compiler.routes_of(op, args, kwargs)
        result, used = nodes.value_of(node), used_outputs(node)
        return Call(op, args, kwargs, result, used, self._target, routes, compiler.routes, lineage.faults, lowered)

    def _decide(self, node: Node, lineage: _Lineage, ask: bool) -> _Outcome | None:
        """None means that the node is fine where it is."""
        op, asks = nodes.real_operator(node), self._compiler.refuses_operators and not lineage.outside
        if nodes.is_assertion(node):
            return _Outcome(Place.HOST) if asks and ask else None
        # For a custom operator that it does not know, torchair would run g++. So those are always asked about.
        ask = asks and (ask or nodes.is_custom(op))
        requested = not lineage.outside and not self._fallback.isdisjoint(names_matching(op))
        if not (ask or requested or self._selection.concerning(node.target)):
            return None
        call = self._call(node, lineage)
        if requested:
            return self._leave(node, call, lineage, REQUESTED)
        left_alone = self._is_left_alone(node)
        faults = [] if left_alone else self._faults(call)
        refusal = self._compiler.refusal(call.op, call.args, call.kwargs) if ask and not faults else None
        if not faults and not refusal:
            return None
        if left_alone:
            return _Outcome(Place.HOST)
        key = _key(node, call)
        if key in lineage.calls or len(lineage.calls) >= MAX_STEPS:
            return _Outcome(Place.CPU if lineage.outside else Place.OUTSIDE, reason="its replacements go in a circle")
        context = (key, lineage.faults, lineage.outside, bool(lineage.calls))
        if context not in self._decisions:
            self._decisions[context] = self._replace(node, call, lineage, faults, refusal)
        return self._decisions[context]

    def _faults(self, call: Call) -> list[Fault]:
        live = (f for f in self._selection.concerning(call.op) if self._selection.is_live(f, self._target, call.routes))
        return [fault for fault in live if self._holds(fault, call)]

    def _refusal_faults(self, call: Call) -> list[Fault]:
        return [
            fault
            for fault in self._selection.concerning(call.op)
            if self._selection.is_wanted(fault)
            and (fault.trigger is Trigger.EITHER or (fault.trigger is Trigger.REFUSAL and self._holds(fault, call)))
        ]

    def _holds(self, fault: Fault, call: Call) -> bool:
        try:
            if not call_by_name(fault.when, call, call.args, call.kwargs):
                return False
            can_stand_down = fault.mended and not self._selection.is_forced(fault)
            return not (can_stand_down and fault.mended and call_by_name(fault.mended, call, call.args, call.kwargs))
        except GuardOnDataDependentSymNode:
            return True  # what cannot be known counts as affected
        except Exception as error:
            raise CureError(f"The condition of the fault {fault.name!r} failed on {call.op}: {error!r}") from error

    def _replace(self, node: Node, call: Call, lineage: _Lineage, faults: list[Fault], refusal: str | None) -> _Outcome:
        """Rungs 2 and 3, and the way down from there."""
        reason, blamed = (faults[0].reason, faults[0].name) if faults else (str(refusal), None)
        on_refusal = self._refusal_faults(call) if self._compiler.refuses_operators and not lineage.outside else []
        keep_alias, declined = must_stay_a_view(node), []
        below = dataclasses.replace(lineage, calls=(*lineage.calls, _key(node, call)))
        place = Place.OUTSIDE if lineage.outside else Place.GRAPH
        for fault in dict.fromkeys([*faults, *on_refusal]):
            for cure in self._selection.cures(fault, call.op):
                try:
                    gm = self._trace_cure(fault, cure, node, call, keep_alias)
                    further = self._settle(gm, dataclasses.replace(below, faults=below.faults | {fault.name}), cure)
                except Decline as decline:
                    declined.append(f"{cure.name}: {decline}")
                    continue
                why, name = (fault.reason, fault.name) if fault in faults else (reason, blamed or fault.name)
                action = f"{cure.name}. {cure.summary}".strip()
                return _Outcome(place, report.CURED, why, action, gm, name, cure.name, further)
        try:
            gm = _or_decline(lambda: decompose(node, keep_alias))
            parts = ", ".join(dict.fromkeys(names_matching(part.target)[1] for part in nodes.calls(gm.graph)))
            further = self._settle(gm, below)
            action = f"PyTorch's decomposition into {parts or 'nothing'}."
            return _Outcome(place, report.DECOMPOSED, reason, action, gm, blamed, None, further)
        except Decline as decline:
            declined.append(f"decomposition: {decline}")
        if keep_alias:
            return _Outcome(Place.HOST)
        tried = f" Tried {'; '.join(dict.fromkeys(declined))}."
        if lineage.outside or call.routes == _EAGER:
            return _on_cpu(node, reason, blamed, tried)
        return self._leave(node, call, lineage, reason, blamed, tried)

    def _leave(
        self, node: Node, call: Call, lineage: _Lineage, reason: str, fault: str | None = None, tried: str = ""
    ) -> _Outcome:
        """Rungs 4 and 5: outside the graph the node meets the eager route's faults."""
        if lineage.calls:
            return _Outcome(Place.OUTSIDE, reason=reason)  # the replacement that holds it is given up
        action = "runs eagerly, outside the graph."
        eager = self._decide(node, _Lineage(outside=True), ask=False)
        if eager is None or eager.place is Place.HOST:
            return _Outcome(Place.OUTSIDE, report.OUTSIDE, reason, action + tried, fault=fault)
        if eager.place is Place.CPU:
            return eager
        action += f" There, {eager.reason}: {eager.action}"
        return dataclasses.replace(eager, kind=report.OUTSIDE, reason=reason, action=action, fault=fault or eager.fault)

    def _trace_cure(self, fault: Fault, cure: Cure, node: Node, call: Call, keep_alias: bool) -> GraphModule:
        try:
            gm = trace(lambda args, kwargs: call_by_name(cure.function, call, args, kwargs), node, keep_alias)
            _check_outputs_present(gm, node)
            return gm
        except Decline:
            raise
        except GuardOnDataDependentSymNode as error:
            raise Decline("a size depends on the data") from error
        except Exception as error:
            if fault in self._selection.own:
                raise CureError(f"The cure {cure.name!r} of {fault.name!r} failed on {call.op}: {error}") from error
            # A built-in cure that meets arguments it was not written for must not cost the user the model.
            raise _failed(error) from error

    def _settle(self, gm: GraphModule, lineage: _Lineage, cure: Cure | None = None) -> tuple[str, ...]:
        """Send a replacement's nodes up the ladder. All must stay where the replaced node was."""
        home, further = Place.OUTSIDE if lineage.outside else Place.GRAPH, list[str]()
        for part in nodes.calls(gm.graph):
            is_needed = cure and not lineage.outside and operator_name(part.target) in cure.needs
            if is_needed and (refusal := self._compiler.refusal(part.target, *nodes.values_of(part))):
                raise Decline(refusal)
            outcome = self._decide(part, lineage, ask=True) or _Outcome(home)
            if outcome.place not in (home, Place.HOST):
                raise Decline(f"it needs {operator_name(part.target)}, but {outcome.reason}")
            _carry_out(gm, part, outcome)
            further += [outcome.fault, *outcome.further] if outcome.fault else outcome.further
        for part in gm.graph.nodes:
            part.meta[_SETTLED] = True
        return tuple(dict.fromkeys(further))


def event_for(node: Node, kind: str, reason: str, action: str, fault: str | None = None) -> Event:
    name, values = operator_name(nodes.real_operator(node)), describe_arguments(node.target, *nodes.values_of(node))
    return Event(kind, name, reason, action, values, nodes.source_line(node), fault)


def _key(node: Node, call: Call) -> Hashable:
    position = {source: index for index, source in enumerate(node.all_input_nodes)}
    wiring = signature(map_arg((node.args, node.kwargs), position.__getitem__))
    picked = frozenset(user.args[1] for user in node.users if user.target is operator.getitem)
    arguments = signature((call.args, call.kwargs))
    return (call.op, arguments, wiring, call.used, picked, must_stay_a_view(node))


def _carry_out(gm: GraphModule, node: Node, outcome: _Outcome) -> None:
    if outcome.replacement is not None:
        splice(gm, node, outcome.replacement)
    else:
        nodes.set_place(node, outcome.place)
        node.meta[_SETTLED] = True


def _on_cpu(node: Node, reason: str, fault: str | None, tried: str) -> _Outcome:
    # A copy on the CPU would hide a mutation, and dropout's mask has a layout that only the NPU's kernels read.
    if nodes.written_nodes(node) or nodes.is_collective(node) or "dropout" in operator_name(node.target):
        return _Outcome(Place.OUTSIDE, report.OUTSIDE, reason, f"runs eagerly, uncured.{tried}", fault=fault)
    return _Outcome(Place.CPU, report.CPU, reason, f"runs on the CPU.{tried}", fault=fault)


def _or_decline(attempt: Callable[[], GraphModule]) -> GraphModule:
    try:
        return attempt()
    except Decline:
        raise
    except Exception as error:
        raise _failed(error) from error


def _failed(error: Exception) -> Decline:
    report.logger.debug("A replacement could not be traced", exc_info=error)
    return Decline(f"it failed, {first_line(error)}")


def _check_outputs_present(gm: GraphModule, node: Node) -> None:
    results, expected = results_of(gm), nodes.value_of(node)
    if isinstance(results, list | tuple):
        for user in node.users:
            if user.target is operator.getitem and user.users:
                index: Any = user.args[1]
                if results[index] is None and expected[index] is not None:
                    raise Decline(f"it leaves out output {index}, which is read")
