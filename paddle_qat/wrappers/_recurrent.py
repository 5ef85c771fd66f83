"""Wrappers for recurrent cells, and for the layers that run their cells as one fused op."""

from __future__ import annotations

from typing import Any

from paddle import Tensor, nn

from .._paddle.overrides import overridable
from .._paddle.structure import Path
from .._plugin import Role
from .._runtime.site import Site
from ._weighted import WeightedWrapper


class CellWrapper(WeightedWrapper):
    """Quantizes the weights, the input and the hidden state. An LSTM's cell state stays float."""

    _weight_axis = 0
    _in_dataflow = False

    @classmethod
    def _weight_names(cls, layer: nn.Layer) -> tuple[str, ...]:
        return tuple(n for n in ("weight_ih", "weight_hh", "weight_ho") if n in layer._parameters)

    @classmethod
    def _input_paths(cls, layer: nn.Layer) -> tuple[Path, ...]:
        return (0,), (1, 0) if isinstance(layer, nn.LSTMCell) else (1,)

    @classmethod
    def _channels(cls, layer: nn.Layer, role: Role, path: Path) -> tuple[int, int]:
        return -1, (layer.weight_ih if path == (0,) else layer.weight_hh).shape[1]

    def _weight_sites(self) -> dict[str, Site]:
        sites = {name: self._sub_layers.get(f"{name}_site") for name in self._weight_names(self)}
        return {name: site for name, site in sites.items() if site is not None}

    @overridable
    def _quantized_weights(self) -> dict[str, Tensor]:
        return {name: site(getattr(self, name)) for name, site in self._weight_sites().items()}

    @overridable
    def _compute(self, args: Any, kwargs: Any) -> Any:
        return self._float_forward(self._quantized_weights(), args, kwargs)


class QuantizedLSTMCell(CellWrapper, nn.LSTMCell):
    _stock = _float_class = nn.LSTMCell


class QuantizedGRUCell(CellWrapper, nn.GRUCell):
    _stock = _float_class = nn.GRUCell


class QuantizedSimpleRNNCell(CellWrapper, nn.SimpleRNNCell):
    _stock = _float_class = nn.SimpleRNNCell


def cells_of(layer: nn.Layer) -> list[nn.Layer]:
    """The cells of an LSTM, GRU or SimpleRNN, by layer and then by direction."""
    if not isinstance(layer, nn.layer.rnn.RNNBase):
        return []
    return [cell for cell in layer.sublayers() if isinstance(cell, nn.RNNCellBase)]


def fused_cells(layer: nn.Layer) -> list[nn.Layer]:
    """The cells that never run, because ``layer`` hands their weights to the fused op."""
    cells = cells_of(layer)
    return cells if cells and layer.could_use_cudnn else []


class FusedWrapper(WeightedWrapper):
    """Keeps the fused op: it gets a quantized input and its cells' quantized weights."""

    _in_dataflow = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("Quantize a recurrent layer in place, with paddle_qat.quantize(layer).")

    @classmethod
    def _weight_names(cls, layer: nn.Layer) -> tuple[str, ...]:
        return ()

    @classmethod
    def _channels(cls, layer: nn.Layer, role: Role, path: Path) -> tuple[int, int]:
        return -1, layer.input_size

    @overridable
    def _compute(self, args: Any, kwargs: Any) -> Any:
        weights, biases = [], []
        for cell in fused_cells(self):
            quantized = cell._quantized_weights() if isinstance(cell, CellWrapper) else {}
            weights += [quantized.get(n, getattr(cell, n)) for n in ("weight_ih", "weight_hh")]
            biases += [cell.bias_ih, cell.bias_hh]
        return self._float_forward({"_all_weights": weights + biases}, args, kwargs)


class QuantizedLSTM(FusedWrapper, nn.LSTM):
    _stock = _float_class = nn.LSTM


class QuantizedGRU(FusedWrapper, nn.GRU):
    _stock = _float_class = nn.GRU


class QuantizedSimpleRNN(FusedWrapper, nn.SimpleRNN):
    _stock = _float_class = nn.SimpleRNN
