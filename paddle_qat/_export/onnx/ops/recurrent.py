"""LSTM, GRU and simple recurrent layers."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...walk import require
from ..graph import (
    Graph,
    Tensor,
)
from ..registry import converts

# The ONNX op, Paddle's gates in ONNX's order, and attributes.
_CELLS: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "LSTM": ("LSTM", [0, 3, 1, 2], {}),
    "GRU": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "RNN_TANH": ("RNN", [0], {}),
    "RNN_RELU": ("RNN", [0], {}),
}


@converts("rnn", ignoring=["input_size", "seed"])
def rnn(
    g: Graph,
    x: Tensor,
    initial_states: list[Tensor],
    parameters: list[Tensor],
    lengths: Tensor | None,
    dropout_state: Tensor,
    *,
    mode: str,
    hidden_size: int,
    num_layers: int,
    is_bidirec: bool,
    dropout_prob: float,
    is_test: bool,
) -> tuple[Tensor, None, list[Tensor]]:
    require(mode in _CELLS, f"mode {mode!r}")
    require(is_test or not dropout_prob, "it is random in training mode")
    directions = 2 if is_bidirec else 1
    require(len(parameters) == 4 * num_layers * directions, "cells without biases")
    require(parameters[1].shape[1] == hidden_size, "proj_size")
    op_type, gates, attributes = _CELLS[mode]
    attributes = attributes | {"direction": "bidirectional" if is_bidirec else "forward"}
    if mode == "RNN_RELU":
        attributes["activations"] = ["Relu"] * directions
    rows = np.arange(len(gates) * hidden_size).reshape(len(gates), -1)[gates].reshape(1, -1)
    # Paddle lists the input and hidden weights of every cell, and then their biases likewise.
    reordered = [g.emit("Gather", parameter, rows) for parameter in parameters]
    weights, biases = reordered[: len(reordered) // 2], reordered[len(reordered) // 2 :]
    lengths = lengths and g.cast(lengths, "int32")
    final_states = []
    for layer in range(num_layers):
        start, stop = layer * directions, (layer + 1) * directions
        input_weight, hidden_weight, input_bias, hidden_bias = (
            g.emit("Concat", *group[2 * start + side : 2 * stop : 2], axis=0)
            for group in (weights, biases)
            for side in (0, 1)
        )
        bias = g.emit("Concat", input_bias, hidden_bias, axis=1)
        states = [g.emit("Slice", state, [start], [stop], [0]) for state in initial_states]
        inputs = (x, input_weight, hidden_weight, bias, lengths, *states)
        y, *states = g.emit_many(
            1 + len(states), op_type, *inputs, hidden_size=hidden_size, **attributes
        )
        x = g.emit("Reshape", g.emit("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, -1])
        final_states.append(states)
    return x, None, [g.emit("Concat", *kind, axis=0) for kind in zip(*final_states)]
