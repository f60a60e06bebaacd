"""From one failure to a graph that works, or to the error that the user should see."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from fxfix import failures
from fxfix.graph import nodes
from fxfix.passes.protocol import Runner
from fxfix.passes.rewriter import Rewriter
from fxfix.runtime.search import Group, OutOfTrials, Search
from fxfix.runtime.traced_graph import TracedGraph

ADVICE = "Set verify=True to search for the node behind this error. Each trial of that search compiles the whole graph."


@dataclass(frozen=True)
class Recovered:
    """`rewriter` is None where the search gave up, and the whole graph runs eagerly."""

    search: Search
    rewriter: Rewriter | None
    runner: Runner
    results: Any


class Investigation:
    """`rehearse` tries a graph and leaves no trace; `perform` is the real call. At compile time both do nothing."""

    def __init__(
        self,
        traced: TracedGraph,
        outside: Mapping[str, str],
        name: str,
        rehearse: Callable[[Runner], Any] = lambda runner: None,
        perform: Callable[[Runner], Any] = lambda runner: None,
    ) -> None:
        self._traced, self._rehearse = traced, rehearse
        self._perform = rehearse if traced.options.strict else perform  # a strict call ends in an error
        self._search = Search(traced, outside, rehearse, name)
        self._eager: Runner | None = None

    def resolve(self, original: Exception, rewriter: Rewriter, earlier: Exception | None = None) -> Recovered:
        """`earlier` is a compile-time failure that was worked around, in a graph that has not run since."""
        if earlier:
            self._working_eager(earlier)
        search, error, doubtful = self._search, original, list[Group]()
        with contextlib.suppress(OutOfTrials):
            while guilty := self._find(original, error, rewriter):
                search.keep_outside(guilty, error)
                is_doubtful, search.met_other_failure = search.met_other_failure, False
                try:
                    if doubtful:
                        self._try_back_inside(doubtful)
                    rewriter = search.rewritten()
                    runner = search.compile(rewriter)
                    return Recovered(search, rewriter, runner, self._perform(runner))
                except Exception as again:
                    if isinstance(again, OutOfTrials) or self._is_final(again):
                        raise
                    # Another failure may have hidden ours in some trials, and so led the search astray.
                    if is_doubtful:
                        doubtful.append(guilty)
                    error = again
        runner = self._working_eager(original)
        return Recovered(search, None, runner, self._perform(runner))

    def _find(self, original: Exception, error: Exception, rewriter: Rewriter) -> Group:
        if guilty := self._search.follow_lead(error, rewriter):
            return guilty
        if self._traced.options.verify:
            self._working_eager(original)
            return self._search.try_everyone(error, rewriter)
        if failures.fingerprint(error) == failures.fingerprint(original):
            error = original
        elif error is not original:
            self._working_eager(original)
        failures.add_note(error, ADVICE)
        raise error

    def _try_back_inside(self, doubtful: list[Group]) -> None:
        self._rehearse(self._search.compile(self._search.rewritten()))  # of use only once no failure is left
        for group in list(doubtful):
            kept = self._search.findings
            self._search.let_back_in(group)
            try:
                self._rehearse(self._search.compile(self._search.rewritten()))
            except Exception as error:
                self._search.findings = kept
                if isinstance(error, OutOfTrials) or failures.must_pass_through(error):
                    raise
            else:
                doubtful.remove(group)

    def _working_eager(self, original: Exception) -> Runner:
        """If eager fails too, the compiler is not to blame."""
        if self._eager is None:
            with self._traced.resumed():
                eager = self._traced.eager_runner(self._traced.eager_graph())
            try:
                self._rehearse(eager)
            except Exception as error:
                if self._is_final(error):
                    raise
                if not isinstance(error, failures.Divergence):
                    raise original from original.__cause__
            self._eager = eager
        return self._eager

    def _is_final(self, error: Exception) -> bool:
        return failures.must_pass_through(error) or nodes.is_users_assertion(error, self._traced.gm)
