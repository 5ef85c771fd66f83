"""The wrapper for Embedding."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from .._paddle.compiling import entry_point, is_tracing
from .._paddle.interception import OpCall
from .._paddle.overrides import overridable
from .._paddle.structure import Path, as_array, first_argument
from .._paddle.threads import lock_of
from .._runtime.padding import masking
from .._runtime.site import Site
from ._fingerprint import cached
from ._weighted import WeightedWrapper

QUERY: Path = ("query",)


def attend_in_float(table: nn.Embedding, query: Tensor, mask: Tensor | None = None) -> Tensor:
    return paddle.matmul(query, table.weight, transpose_y=True)


class QuantizedEmbedding(WeightedWrapper, nn.Embedding):
    """``nn.Embedding`` on a quantized table, with a row for a channel. ``weight`` stays float.

    Examples:
        >>> layer = QuantizedEmbedding(paddle.nn.Embedding(9, 4), weight_bits=4)
        >>> layer(paddle.to_tensor([5, 3])).shape[1]
        4
    """

    _stock = _float_class = nn.Embedding
    _weight_axis = 0
    _in_dataflow = False

    @classmethod
    def _input_paths(cls, layer: nn.Layer) -> tuple[Path, ...]:
        return (QUERY,)

    @classmethod
    def _channels(cls, layer: nn.Layer, role: Any, path: Path) -> tuple[int, int]:
        return -1, layer.weight.shape[1]

    def _bind_input(self, path: Path, site: Site) -> None:
        site.is_optional = True

    @overridable
    def _table(self) -> Tensor:
        site = self.weight_site
        if site is None or not site.is_on:
            return self.weight
        return cached(self, site, lambda site: site(self.weight))

    @overridable
    def _compute(self, args: Any, kwargs: Any) -> Any:
        site = self.weight_site
        if site is None or not site.is_on:
            return self._float_forward({}, args, kwargs)
        wants_sparse = self._sparse and self.training and not self.weight.stop_gradient
        if wants_sparse and not is_tracing() and paddle.is_grad_enabled():
            if self._rounds_rows_apart(site):
                return self._look_up_sparsely(site, first_argument(args, kwargs))
            warnings.warn(
                f"The gradient of {site.info} is dense despite sparse=True, since the whole table "
                "goes through its plug-ins. Use a range for each row, as the default recipe does, "
                "or skip the layer with a Rule.",
                stacklevel=2,
            )
        return self._float_forward({"weight": self._table(), "_sparse": False}, args, kwargs)

    def _rounds_rows_apart(self, site: Site) -> bool:
        is_own = site.preprocess is None and site.has_only_builtin_plugins() and self._is_stock()
        return is_own and site.quantizer.rounds_rows_apart

    def _look_up_sparsely(self, site: Site, ids: Tensor) -> Tensor:
        """The table's own gradient is sparse only if nothing lies between it and the look-up."""
        index = ids.flatten()
        rows = self._float_forward({}, (index,), {})
        rows = site.quantize_rows(self.weight, index, rows) if index.size else rows
        return rows.reshape([*ids.shape, rows.shape[1]])

    @entry_point
    def attend(self, query: Tensor, mask: Tensor | None = None) -> Tensor:
        """``Q(query) @ Q(table).T``: an output head that is tied to the table, and ships once.

        ``mask`` is true for the queries that are not padding.
        """
        site = self._sub_layers.get("input_site_query")
        if site is not None:
            with masking([site], [] if mask is None else [mask]):
                query = site(query)
        with lock_of(self):
            return self._attend((query,), {})

    @overridable
    def _attend(self, args: Any, kwargs: Any) -> Tensor:
        return paddle.matmul(args[0], self._table(), transpose_y=True)


def is_product_with(table: Tensor, call: OpCall) -> bool:
    """Whether a matmul is ``x @ table.T``, by its flag or on a transposed view or copy."""
    other = call.operands[1]
    flags = [*call.attributes, False, False]
    transposes = [call.options.get(f"transpose_{name}", flag) for name, flag in zip("xy", flags)]
    if transposes[0] or other.shape != table.shape[:: 1 if transposes[1] else -1]:
        return False
    if is_tracing() or (other is table and transposes[1]):
        return True
    if not transposes[1] and other.data_ptr() == table.data_ptr():
        return other.strides == table.strides[::-1]
    return np.array_equal(as_array(other), as_array(table) if transposes[1] else as_array(table).T)


class TiedHead:
    """Stands in for a product with an Embedding's table, however ``forward`` spells it."""

    def __init__(self, table: QuantizedEmbedding, rounds_query: bool) -> None:
        self.table, self._rounds_query = table, rounds_query

    def run(self, call: OpCall, operands: list[Any]) -> Tensor | None:
        if not is_product_with(self.table.weight, call):
            return None
        if self._rounds_query:
            return self.table.attend(operands[0])
        return self.table._attend((operands[0],), {})
