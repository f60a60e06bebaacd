"""A seeded slice of the random programs, and the trials that the sweeps are made of."""

import pytest
import torch

from benchmarks import trials
from benchmarks.programs import FLAVOURS, Program
from benchmarks.random_programs import try_program

pytestmark = [pytest.mark.npu, pytest.mark.filterwarnings("ignore")]


LATER_SEEDS = (5, 6, 7, 10, 11, 12, 13, 14)  # PyTorch itself cannot run program 8, or compile program 9


@pytest.mark.parametrize(
    "seed", [*range(len(FLAVOURS)), *(pytest.param(n, marks=pytest.mark.slow) for n in LATER_SEEDS)]
)
def test_a_random_program_gives_eagers_results(seed):
    program = Program(seed)
    assert str(program) == str(Program(seed))
    outcome = try_program(program)
    assert outcome.status == trials.RIGHT, f"{outcome.problem}\n{program}"


def test_calls_that_share_a_graph_are_parted_to_find_the_failures():
    x = torch.tensor([1.0, 2.0, 3.0])
    functions = {"neg": torch.neg, "std": torch.std, "roll": lambda x: x.roll(1), "list": lambda x: str(x)}
    cases = [trials.Case(name, function, (x,)) for name, function in functions.items()]
    statuses = [outcome.status for outcome in trials.try_each(cases, trials.PLAIN)]
    assert statuses == [trials.RIGHT, trials.WRONG, trials.RAISES, trials.EXCLUDED]
    assert [(o.cases, o.status) for o in trials.try_each(cases[:3])] == [(["neg", "std", "roll"], trials.RIGHT)]
