"""One step of an RNN, a GRU or an LSTM, written out in products and pointwise operators."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megapick.graph.capture.sizes import CannotLower

Cell = Callable[..., Any]


def _rnn_cell(
    activation: Callable[[Tensor], Tensor], x: Tensor, h: Tensor, *weights: Any
) -> Tensor:
    of_input, of_state = _products(x, h, *weights)
    return activation(of_input + of_state)


def _gru_cell(x: Tensor, h: Tensor, *weights: Any) -> Tensor:
    of_input, of_state = (gates.chunk(3, -1) for gates in _products(x, h, *weights))
    reset, update = (torch.sigmoid(of_input[i] + of_state[i]) for i in (0, 1))
    new = torch.tanh(of_input[2] + reset * of_state[2])
    return (h - new) * update + new


def _lstm_cell(x: Tensor, state: Sequence[Tensor], *weights: Any) -> tuple[Tensor, Tensor]:
    of_input, of_state = _products(x, state[0], *weights)
    in_gate, forget_gate, cell_gate, out_gate = (of_input + of_state).chunk(4, -1)
    cell = forget_gate.sigmoid() * state[1] + in_gate.sigmoid() * cell_gate.tanh()
    return out_gate.sigmoid() * cell.tanh(), cell


def _products(
    x: Tensor, h: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> tuple[Tensor, Tensor]:
    return F.linear(x, w_ih, b_ih), F.linear(h, w_hh, b_hh)


def _layers(
    cell: Cell, x: Tensor, state: Any, weights: list[Tensor], *options: Any
) -> tuple[Tensor, ...]:
    """For a sequence of one element, on which the two directions differ only in their weights."""
    has_biases, layers, dropout, is_training, is_bidirectional, is_batch_first = options
    if dropout and is_training:
        raise CannotLower("a recurrent layer drops out")
    is_lstm, directions = cell is _lstm_cell, 1 + is_bidirectional
    each, used = len(weights) // (layers * directions), 4 if has_biases else 2
    time, states = int(is_batch_first), list[tuple[Tensor, ...]]()
    if x.shape[time] != 1:
        raise CannotLower("it runs a recurrent layer over a sequence")
    x = x.select(time, 0)
    for layer in range(layers):
        for index in range(layer * directions, (layer + 1) * directions):
            own = weights[index * each : (index + 1) * each]
            if is_lstm:
                h, c = cell(x, [part[index] for part in state], *own[:used])
                has_projection = each > used
                states.append((F.linear(h, own[used]) if has_projection else h, c))
            else:
                states.append((cell(x, state[index], *own[:used]),))
        x = torch.cat([one[0] for one in states[-directions:]], -1)
    output = x.unsqueeze(0).transpose(0, time)
    return output, *(torch.stack(parts) for parts in zip(*states, strict=True))


_CELLS: dict[str, Cell] = {
    "rnn_tanh": partial(_rnn_cell, torch.tanh),
    "rnn_relu": partial(_rnn_cell, torch.relu),
    "gru": _gru_cell,
    "lstm": _lstm_cell,
}
COMPOSITES = {f"aten::{name}_cell": cell for name, cell in _CELLS.items()} | {
    f"aten::{name}.input": partial(_layers, cell) for name, cell in _CELLS.items()
}
