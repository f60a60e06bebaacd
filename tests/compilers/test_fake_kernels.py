"""Faults that strike in dynamo, before any backend is called."""

import pytest
import torch
import torch.nn.functional as F
from support import python, run

import fxfix


def resize_channels_last(x):
    return F.interpolate(x.permute(0, 3, 1, 2), size=(5, 6), mode="bicubic")


@pytest.mark.npu
def test_channels_last_traces_unless_that_is_disabled_and_real_tensors_are_untouched():
    x = torch.randn(1, 4, 4, 3, requires_grad=True)
    with pytest.raises(Exception, match="only supported contiguous memory format"):
        run(resize_channels_last, [x], disable=["traced_memory_format"])
    (event,) = [e for e in run(resize_channels_last, [x]).report.events if e.fault == "traced_memory_format"]
    assert "F.interpolate" in event.source
    with pytest.raises(RuntimeError, match="only supported contiguous memory format"):
        torch.ones(2, 3, 4, 5).npu().contiguous(memory_format=torch.channels_last)


@pytest.mark.npu
@pytest.mark.slow
def test_the_named_backend_has_the_cure_before_dynamo_traces():
    code = """
        import torch, fxfix
        fxfix.simulate("A2")
        x = torch.randn(2, 3, 4, 5)
        y = torch.compile(lambda x: x.contiguous(memory_format=torch.channels_last) * 2, backend="fxfix")(x.npu())
        print(torch.equal(y.cpu(), x * 2))
    """
    assert python(code).stdout.strip() == "True"


def test_backends_that_differ_in_disable_do_not_disturb_each_other():
    z, window = torch.randn(5, 6, dtype=torch.complex64), torch.ones(9)
    curing, plain = (fxfix.backend("eager", target="A2", disable=names) for names in ([], ["traced_odd_istft"]))

    def odd(z):
        return torch.istft(z, 9, 3, window=window)

    with pytest.raises(torch._dynamo.exc.TorchDynamoException):
        torch.compile(odd, backend=plain, fullgraph=True)(z)
    torch._dynamo.reset()
    torch.testing.assert_close(torch.compile(odd, backend=curing, fullgraph=True)(z), odd(z))


@pytest.mark.npu
def test_a_symbolic_setting_traces_and_stays_symbolic():
    def function(x):
        return x.repeat_interleave(x.shape[0], 1), F.adaptive_avg_pool2d(x, (2, x.shape[-1] // 3))

    inputs = [torch.randn(2, 5, 12)], [torch.randn(3, 7, 15)]
    with pytest.raises(Exception, match="only concrete integers"):
        run(function, *inputs, dynamic=True, disable=["traced_symbolic_setting"])
    result = run(function, *inputs, dynamic=True)
    assert "traced_symbolic_setting" in result.faults and result.dynamo_graphs == 1
