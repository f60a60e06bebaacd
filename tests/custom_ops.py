"""Real custom operators for the tests, honest and lying, and real torchair converters for some of them."""

import functools

import torch
from torch import Tensor
from torch.library import custom_op


@custom_op("npu::test_dequant_fp8_weight", mutates_args=())
def dequant(weight: Tensor, scale: Tensor, scratch: Tensor) -> Tensor:
    blocks = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return (weight.float() * blocks[: weight.shape[0], : weight.shape[1]]).bfloat16()


dequant.register_fake(lambda weight, scale, scratch: weight.new_empty(weight.shape, dtype=torch.bfloat16))


@custom_op("fxfix_test::healthy", mutates_args=())
def healthy(x: Tensor) -> Tensor:
    return x + 1


@custom_op("fxfix_test::unconverted", mutates_args=())
def unconverted(x: Tensor) -> Tensor:
    return x * 3


@custom_op("fxfix_test::sums_long_inputs", mutates_args=())
def sums_long_inputs(x: Tensor) -> Tensor:
    """Its result broadcasts, so nothing later would notice."""
    return x.sum(0, keepdim=True) if x.shape[0] > 4 else x.clone()


@custom_op("fxfix_test::widens", mutates_args=())
def widens(x: Tensor) -> Tensor:
    return x.double()


for _op in (healthy, unconverted, sums_long_inputs, widens):
    _op.register_fake(torch.empty_like)


@custom_op("fxfix_test::halves", mutates_args=(), schema="(Tensor x, bool lie) -> Tensor[]")
def halves(x, lie):
    return [part.clone() for part in x.chunk(4 if lie else 2)]


halves.register_fake(lambda x, lie: [torch.empty_like(part) for part in x.chunk(2)])


@custom_op("fxfix_test::counts", mutates_args=("counter",))
def counts(x: Tensor, counter: Tensor, lie: bool) -> tuple[Tensor, Tensor]:
    counter += 1
    return x + 1, x.sum() if lie else x * 2


counts.register_fake(lambda x, counter, lie: (torch.empty_like(x), torch.empty_like(x)))


@custom_op("fxfix_test::positives", mutates_args=())
def positives(x: Tensor, lie: bool) -> tuple[Tensor, Tensor]:
    return x[x > 0], x[x > 0][int(lie) :].clone()


@positives.register_fake
def _(x, lie):
    count = torch.library.get_ctx().new_dynamic_size()
    return x.new_empty(count), x.new_empty(count)


_library = torch.library.Library("fxfix_test", "FRAGMENT")
_library.define("maybe(Tensor x, bool promise, bool give) -> (Tensor, Tensor?)")
_library.impl("maybe", lambda x, promise, give: (x + 1, x * 2 if give else None), "CPU")
_library.impl("maybe", lambda x, promise, give: (x + 1, x * 2 if promise else None), "Meta")
maybe = torch.ops.fxfix_test.maybe


@functools.cache
def register_converters():
    import torchair

    @torchair.register_fx_node_ge_converter(torch.ops.npu.test_dequant_fp8_weight.default)
    def convert_dequant(weight, scale, scratch, meta_outputs=None):
        inputs = {"weight": weight, "scale": scale, "scratch": scratch}
        return torchair.ge.custom_op("DequantFp8Weight", inputs=inputs, outputs=["y"])

    @torchair.register_fx_node_ge_converter(torch.ops.fxfix_test.healthy.default)
    def convert_healthy(x, meta_outputs=None):
        return torchair.ge.custom_op("Healthy", inputs={"x": x}, outputs=["y"])
