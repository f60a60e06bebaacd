"""The fused LSTM operators. PyTorch writes out every other recurrent layer by itself."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfix.patterns.fault import Decline, Example
from fxfix.patterns.lowerings import unconverted
from fxfix.patterns.toolkit import aten, is_static, widened

_LSTM_MODE = 2
_MAX_STEPS = 128

RECURRENT = unconverted(
    "recurrent",
    "the fused LSTM layer and cell",
    Example(
        lambda x, state, *weights: torch.lstm(x, (state, state), weights, False, 1, 0.0, False, False, False),
        lambda: [torch.randn(1, 2, 4), torch.randn(1, 2, 5), torch.randn(20, 4), torch.randn(20, 5)],
    ),
)


def _step(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The new hidden and cell states, and the opened gates."""
    admit, forget, candidate, emit = gates.chunk(4, -1)
    admit, forget, candidate, emit = admit.sigmoid(), forget.sigmoid(), candidate.tanh(), emit.sigmoid()
    cell = forget * cell + admit * candidate
    return emit * cell.tanh(), cell, [admit, forget, candidate, emit]


@RECURRENT.cure_for(aten.mkldnn_rnn_layer.default)
def unroll_lstm(
    x: Tensor, hx_: Tensor, cx_: Tensor, reverse: bool, mode: int, has_biases: bool, **given: Tensor
) -> Sequence[Tensor | None]:
    """Write out each step, with the inputs projected all at once."""
    if mode != _LSTM_MODE or given["batch_sizes"]:
        raise Decline("it is not an LSTM over sequences of one length")
    if not is_static(x.shape[0]) or x.shape[0] > _MAX_STEPS:
        raise Decline(f"only a fixed length of up to {_MAX_STEPS} steps is written out")
    bias = widened(given["weight2"]) + widened(given["weight3"]) if has_biases else None
    projected, recurrence = F.linear(widened(x), widened(given["weight0"]), bias).unbind(), widened(given["weight1"])
    hidden, cell = (widened(state).flatten(0, -2) for state in (hx_, cx_))
    outputs = []
    for gates in reversed(projected) if reverse else projected:
        hidden, cell, _ = _step(gates + F.linear(hidden, recurrence), cell)
        outputs.append(hidden)
    output = torch.stack(outputs[::-1] if reverse else outputs).to(x.dtype)
    # The last output is the kernel's workspace. If a backward reads it, the cure is declined.
    return output, hidden.reshape(hx_.shape).to(hx_.dtype), cell.reshape(cx_.shape).to(cx_.dtype), None


@RECURRENT.cure_for(aten._thnn_fused_lstm_cell.default)
def lstm_cell(
    input_gates: Tensor, hidden_gates: Tensor, cx: Tensor, input_bias: Tensor | None, hidden_bias: Tensor | None
) -> Sequence[Tensor]:
    """Write out the gates."""
    terms = [widened(term) for term in (hidden_gates, input_bias, hidden_bias) if term is not None]
    hidden, cell, opened = _step(sum(terms, widened(input_gates)), widened(cx))
    return [output.to(cx.dtype) for output in (hidden, cell, torch.cat(opened, -1))]


@RECURRENT.cure_for(aten._thnn_fused_lstm_cell_backward_impl.default, name="lstm_cell")
def lstm_cell_backward(
    grad_hy: Tensor | None, grad_cy: Tensor | None, cx: Tensor, cy: Tensor, workspace: Tensor, has_bias: bool
) -> Sequence[Tensor | None]:
    """Write out the gates."""
    admit, forget, candidate, emit = widened(workspace).chunk(4, -1)
    squashed = widened(cy).tanh()
    grad_hidden, grad_cell = (torch.zeros_like(squashed) if g is None else widened(g) for g in (grad_hy, grad_cy))
    grad_cell = grad_cell + aten.tanh_backward(grad_hidden * emit, squashed)
    gates = [
        aten.sigmoid_backward(grad_cell * candidate, admit),
        aten.sigmoid_backward(grad_cell * widened(cx), forget),
        aten.tanh_backward(grad_cell * admit, candidate),
        aten.sigmoid_backward(grad_hidden * squashed, emit),
    ]
    grad_gates = torch.cat(gates, -1)
    grad_bias = grad_gates.sum(0).to(cx.dtype) if has_bias else None
    return grad_gates.to(cx.dtype), (grad_cell * forget).to(cx.dtype), grad_bias
