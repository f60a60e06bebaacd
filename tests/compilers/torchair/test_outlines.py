"""One conversion speaks for the simple calls that share its outline."""

import random

import pytest
import torch

from fxfix.compilers.torchair import entry
from fxfix.compilers.torchair.conversion import Conversions
from fxfix.compilers.torchair.outlines import outline_of
from fxfix.internals import FakeTensorMode
from fxfix.options import Options

aten = torch.ops.aten


def test_sizes_and_ordinary_factors_share_an_outline_and_special_ones_do_not():
    def outline(shape=(3, 4), factor=0.3, dtype=torch.float32):
        return outline_of(aten.mul.Tensor, (torch.empty(shape, dtype=dtype), factor), {})

    assert outline() == outline((7, 1, 2), -1.7)
    others = [outline(factor=factor) for factor in (0.0, 0.5, 1.0, 2, 1e30, float("inf"), float("nan"))]
    others += [outline(shape) for shape in ((), (0, 4))] + [outline(dtype=torch.int32), outline()]
    assert len(set(others)) == len(others)
    assert outline_of(aten.mm.default, (torch.empty(2, 2), torch.empty(2, 2)), {}) is None


@pytest.mark.npu
def test_the_short_answer_is_the_converters_own():
    conversions, chance = Conversions(entry.config_for("torchair", Options.parse({}))), random.Random(0)
    operators = [aten.add.Tensor, aten.pow.Tensor_Scalar, aten.fmod.Scalar, aten.clamp_min.default, aten.ge.Scalar]
    refused = set()
    for _ in range(80):
        with FakeTensorMode():
            x = torch.empty(chance.choices([1, 2, 9], k=chance.randint(0, 3)), device="npu")
        call = chance.choice(operators), (x, chance.choice([0.3, 2.0, -7.1])), {}
        refused.add(conversions.refusal(*call) is not None)
        assert conversions.refusal(*call) == conversions.verdict(*call).refusal, call
    assert refused == {False, True}
