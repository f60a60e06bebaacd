"""Would a fault stand down if the vendor mended it? Its sign is shown the GE operators that its own cure becomes."""

import dataclasses
import importlib

import pytest
from converters import replace_converter

from fxfix.graph.one_call import graph_of_call
from fxfix.passes.ladder import Ladder
from fxfix.patterns.arguments import as_call, by_name, call_by_name

SHOWN_ELSEWHERE = {"lost_transpose"}  # it is no converter's; test_views.py switches the optimiser off


def written_converter(fault):
    """For a fault with no cure, or with one that torchair's view optimiser hides."""
    api = importlib.import_module("torchair._ge_concrete_graph.ge_apis")
    return {
        "bit_view_rank": lambda x, dtype, meta_outputs=None: api.Reshape(api.Bitcast(x, type=6), [2, 12]),
        "complex_view_precision": lambda x, meta_outputs=None: api.Complex(*api.Unpack(x, num=2, axis=-1)),
        "multinomial_replacement": lambda x, count, replacement=False, meta_outputs=None, **rest: (
            api.MultinomialWithReplacement(x, 0, 0, numsamples=count, replacement=replacement)
        ),
        "randint_range": lambda high, size, meta_outputs=None, **rest: api.RandomUniformInt(size, 0, high),
    }.get(fault.name)


def watch_signs(fault, monkeypatch):
    """A list that gets, for each call that meets the fault, what `mended` says of a mended converter."""
    signs, replace, converter = [], Ladder._replace, written_converter(fault)

    def watching(ladder, node, call, lineage, trouble):
        def lowered(**changes):
            args, kwargs = as_call(call.op, by_name(call.op, call.args, call.kwargs) | changes)
            gm, inputs = graph_of_call(call.op, args, kwargs, call.result)
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(Ladder, "_replace", replace)
                if converter:
                    replace_converter(patch, call.op, converter)
                else:
                    inner = Ladder(gm, ladder._compiler, ladder._target, ladder._selection)
                    inner.climb(ask=True)
                    inner.cure_by_neighbours()
                return ladder._compiler._conversions._convert(gm, inputs)

        if fault in trouble.faults:
            mended = dataclasses.replace(call, lowered=lowered)
            signs.append(call_by_name(fault.mended, mended, call.args, call.kwargs))
        return replace(ladder, node, call, lineage, trouble)

    monkeypatch.setattr(Ladder, "_replace", watching)
    return signs
