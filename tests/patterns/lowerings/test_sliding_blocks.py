import random

import pytest
import torch
import torch.nn.functional as F
from support import run, run_plain

import fxfix
from fxfix.patterns.lowerings.sliding_blocks import add_blocks, gather_frames


def random_blocks(rng):
    choices = {"kernel_size": [1, 2, 3, 5], "dilation": [1, 1, 2, 3], "padding": [0, 1, 4], "stride": [1, 2, 3, 7]}
    geometry = {name: rng.choices(values, k=2) for name, values in choices.items()}
    reach = [(k - 1) * d + 1 for k, d in zip(geometry["kernel_size"], geometry["dilation"], strict=True)]
    size = [max(1, r - 2 * p) + rng.randint(0, 9) for r, p in zip(reach, geometry["padding"], strict=True)]
    return torch.randn(*rng.choice([(1,), (3,), (2, 3), (0, 2)]), *size), geometry


@pytest.mark.parametrize(
    "function", [lambda x: x.unfold(1, 2, 1) * 2, lambda x: F.unfold(x, 2), lambda x: F.fold(x, (3, 3), 2)]
)
def test_plain_torchair_refuses(function):
    with pytest.raises(Exception, match="ge_converter is not implemented"):
        run_plain(function, [torch.randn(2, 4, 4)])


def test_random_frames_are_eagers():
    rng = random.Random(0)
    for _ in range(300):
        x = torch.randn([rng.choice([0, 1, 2, 9, 24, 25]) for _ in range(rng.randint(0, 3))])
        dim = rng.randrange(-x.dim(), x.dim()) if x.dim() else rng.choice([0, -1])
        size, step = rng.randint(0, x.shape[dim] if x.dim() else 1), rng.choice([1, 2, 3, 4, 8, 30])
        torch.testing.assert_close(gather_frames(x, dim, size, step), x.unfold(dim, size, step), rtol=0, atol=0)


def test_random_blocks_are_eagers():
    rng = random.Random(1)
    for _ in range(300):
        x, geometry = random_blocks(rng)
        blocks, size = F.unfold(x, **geometry), list(x.shape[-2:])
        blocks = torch.randn_like(blocks)
        blocks.view(-1)[:1] = rng.choice([1.0, torch.nan, torch.inf])
        expected = F.fold(blocks, size, **geometry)
        torch.testing.assert_close(add_blocks(blocks, size, **geometry), expected, equal_nan=True)


@pytest.mark.slow
def test_random_blocks_convert_and_train():
    rng = random.Random(2)
    images, geometries = zip(*(random_blocks(rng) for _ in range(6)), strict=True)

    def there_and_back(images):
        return [F.fold(F.unfold(x, **g).sin(), x.shape[-2:], **g) for x, g in zip(images, geometries, strict=True)]

    result = run(there_and_back, [[x.requires_grad_() for x in images]])
    assert {event.cure for event in result.report.events} >= {"add_blocks"}


@pytest.mark.slow
def test_other_dtypes():
    def there_and_back(*images):
        return [(F.fold(F.unfold(x, 2), (4, 5), 2), x.unfold(-1, 3, 2).clone()) for x in images]

    x = torch.randint(0, 3, (1, 2, 4, 5))
    run(there_and_back, [x.half(), x.bfloat16(), x * (1 + 2j)])
    run(lambda *xs: [x.unfold(0, 1, 1).unfold(2, 3, 1).clone() for x in xs], [x, x > 0])


@pytest.mark.slow
def test_image_sizes_share_one_graph():
    def there_and_back(x):
        return F.fold(F.unfold(x, (3, 2), (1, 2), 1, (2, 1)).sin(), x.shape[-2:], (3, 2), (1, 2), 1, (2, 1))

    result = run(there_and_back, *([torch.randn(2, 3, n, n + 3)] for n in (7, 8, 9, 12)), dynamic=True)
    assert result.dynamo_graphs == 1


@pytest.mark.slow
def test_lengths_share_one_graph_whatever_is_left_over():
    inputs = [[torch.randn(3, n, requires_grad=True)] for n in (30, 31, 32, 33, 34)]
    result = run(lambda x: (x.unfold(1, 6, 4).sum(-1), x.unfold(1, 2, 5).sum(-1)), *inputs, dynamic=True)
    assert result.dynamo_graphs == 1


def test_frames_that_are_returned_still_share_the_inputs_memory():
    x = torch.randn(9)
    frames, doubled = torch.compile(lambda x: (x.unfold(0, 3, 2), x * 2), backend=fxfix.backend(target="A2"))(x)
    x.add_(1)
    assert torch.equal(frames, x.unfold(0, 3, 2))
