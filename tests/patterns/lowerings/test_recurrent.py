import pytest
import torch
from support import run, run_plain
from torch import nn

import fxfix

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def traced_rnns():
    with torch._dynamo.config.patch(allow_rnn=True):
        yield


@torch.no_grad()
def test_plain_torchair_refuses_an_lstm():
    with pytest.raises(Exception, match="(?i)mkldnn_rnn_layer|lstm_?npu"):
        run_plain(nn.LSTM(4, 5), [torch.randn(3, 2, 4)])


@torch.no_grad()
@pytest.mark.parametrize(("bias", "device"), [(True, "cpu"), (False, None)])
def test_an_lstm_is_one_graph(bias, device):
    lstm = nn.LSTM(4, 5, num_layers=2, bias=bias, bidirectional=True, batch_first=True)
    result = run(lstm, [torch.randn(2, 3, 4), (torch.randn(4, 2, 5), torch.randn(4, 2, 5))], device=device)
    assert len(result.graphs) == 1


@torch.no_grad()
def test_a_long_sequence_is_not_unrolled():
    result = run(nn.LSTM(4, 5), [torch.randn(129, 2, 4)], whole=False)
    assert len(result.outside) == 1 and "up to 128 steps" in str(result.report)


@pytest.mark.npu
@pytest.mark.slow
def test_a_deep_and_long_lstm_stays_fused_both_ways():
    result = run(nn.LSTM(4, 5, 8), [torch.randn(128, 2, 4, requires_grad=True)], whole=False, rtol=1e-4, atol=1e-4)
    assert sorted(result.outside) == ["npu.npu_lstm.default"] * 8 + ["npu.npu_lstm_backward.default"] * 8


@pytest.mark.parametrize(
    ("layer", "shape"), [(nn.LSTM, (2, 3, 4)), (nn.GRU, (2, 3, 4)), (nn.LSTMCell, (3, 4)), (nn.GRUCell, (3, 4))]
)
def test_a_training_step_stays_in_the_graph(layer, shape):
    if layer is nn.LSTM and torch.__version__ < (2, 7):
        pytest.skip("this torch's own trace gives the final states an axis too many")
    assert len(run(layer(4, 5), [torch.randn(shape, requires_grad=True)]).graphs) == 2


@pytest.mark.npu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "settings", "dtype"),
    [
        (nn.LSTM, {"batch_first": True}, torch.float32),
        (nn.LSTM, {"num_layers": 2, "bidirectional": True}, torch.float32),
        (nn.LSTM, {"proj_size": 3}, torch.float32),
        (nn.GRU, {"num_layers": 2, "bidirectional": True, "bias": False, "batch_first": True}, torch.float32),
        (nn.GRU, {}, torch.bfloat16),
    ],
    ids=str,
)
def test_each_of_torch_npus_forms_trains(layer, settings, dtype):
    module, tolerance = layer(4, 5, **settings).to(dtype), 0.05 if dtype == torch.bfloat16 else None
    run(module, [torch.randn(2, 2, 4).to(dtype).requires_grad_()], rtol=tolerance, atol=tolerance)


@pytest.mark.npu
@torch.no_grad()
def test_the_dropout_between_layers_is_not_skipped():
    lstm, x = nn.LSTM(4, 5, num_layers=2, dropout=0.5).npu(), torch.randn(2, 8, 4).npu()
    compiled = torch.compile(lstm, backend=fxfix.backend(strict=True), fullgraph=True)
    assert torch.equal(lstm(x)[0], lstm(x)[0])
    assert not torch.equal(compiled(x)[0], compiled(x)[0])


def test_the_fused_cell_of_accelerators():
    cell = nn.LSTMCell(4, 5)
    inputs = [torch.randn(3, n, requires_grad=True) for n in (4, 5, 5)]

    def fused(x, h, c):  # it has no CPU kernel, so only the cure can compute it
        return aten._thnn_fused_lstm_cell(x @ cell.weight_ih.T, h @ cell.weight_hh.T, c, cell.bias_ih, cell.bias_hh)[:2]

    def with_gradients(hidden, state):
        return hidden, state, torch.autograd.grad((hidden.sin() * state).sum(), [*inputs, *cell.parameters()])

    compiled = torch.compile(fused, backend=fxfix.backend(target="A2", strict=True), fullgraph=True)
    torch.testing.assert_close(with_gradients(*compiled(*inputs)), with_gradients(*cell(inputs[0], inputs[1:])))
