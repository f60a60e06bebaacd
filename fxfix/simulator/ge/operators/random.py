"""Random operators, and dropout.

They are stateless: a seed and an offset decide the numbers, which lets a checkpoint draw them again. The numbers have
the chip's distribution, and are not the chip's own.
"""

import collections
import itertools

import torch
from torch import Tensor

from fxfix.simulator.ge.operators.registry import Attributes, defines, dtype_of, ints, one, widened
from fxfix.simulator.values.dropout import packed, unpacked

# An offset from here up asks for what eager would draw next on the CPU. That generator has no offsets, so its state is
# kept for the latest draws, in case a checkpoint repeats one.
_FIRST_CPU_DRAW, _KEPT_STATES = 2**62, 4096
_cpu_draws = itertools.count(_FIRST_CPU_DRAW, 4)
_cpu_states: collections.OrderedDict[int, Tensor] = collections.OrderedDict()


def offsets_for_cpu_draws(count: int) -> Tensor:
    return torch.tensor([next(_cpu_draws) for _ in range(count)], dtype=torch.int64, device="cpu")


def _generator(seed: Tensor, offsets: Tensor) -> torch.Generator:
    offset, generator = ints(offsets)[-1], torch.Generator()
    if offset < _FIRST_CPU_DRAW:
        return generator.manual_seed(hash((one(seed), offset)) % 2**32)
    if offset in _cpu_states:
        return generator.set_state(_cpu_states[offset])
    _cpu_states[offset] = torch.default_generator.get_state()
    if len(_cpu_states) > _KEPT_STATES:
        _cpu_states.popitem(last=False)
    return torch.default_generator


@defines("StatelessRandomUniformV2")
def uniform(a: Attributes, shape: Tensor, key: Tensor, counter: Tensor, algorithm: Tensor) -> Tensor:
    return torch.rand(ints(shape), dtype=dtype_of(a.dtype), generator=_generator(key, counter))


@defines("StatelessRandomNormalV2")
def normal(a: Attributes, shape: Tensor, key: Tensor, counter: Tensor, algorithm: Tensor) -> Tensor:
    return torch.randn(ints(shape), dtype=dtype_of(a.dtype), generator=_generator(key, counter))


@defines("StatelessBernoulli")
def bernoulli(a: Attributes, shape: Tensor, probability: Tensor, seed: Tensor, offset: Tensor) -> Tensor:
    chance = one(probability) if probability.numel() == 1 else probability
    return torch.empty(ints(shape), dtype=dtype_of(a.dtype)).bernoulli_(chance, generator=_generator(seed, offset))


@defines("StatelessRandperm")
def permutation(a: Attributes, count: Tensor, seed: Tensor, offset: Tensor) -> Tensor:
    return torch.randperm(one(count), dtype=dtype_of(a.dtype), generator=_generator(seed, offset))


@defines("MultinomialWithReplacement")
def multinomial(a: Attributes, weights: Tensor, seed: Tensor, offset: Tensor) -> Tensor:
    return torch.multinomial(weights, a.numsamples, a.replacement, generator=_generator(seed, offset))


@defines("StatelessDropOutGenMask")
def dropout_mask(
    a: Attributes, shape: Tensor, keep: Tensor, seed: Tensor, other_seed: Tensor, offset: Tensor
) -> Tensor:
    return packed(torch.empty(ints(shape), dtype=torch.bool).bernoulli_(one(keep), generator=_generator(seed, offset)))


@defines("DropOutDoMask")
def dropout(a: Attributes, x: Tensor, mask: Tensor, keep: Tensor) -> Tensor:
    return torch.where(unpacked(mask, x.shape), widened(x) * (1 / keep.float()), 0).to(x.dtype)
