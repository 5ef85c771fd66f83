"""The operands of attention's two matrix products."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.nn import functional
from paddle.nn.layer.transformer import _convert_attention_mask

from .._paddle.attributes import has_own
from .._paddle.compiling import entry_point
from .._paddle.layers import has_own_forward
from ._base import Wrapper

OPERANDS = ("query", "key", "probability", "value")


class Operand(nn.Layer):
    """An identity, so that an operand has a name for rules and a place for its quantizer."""

    def __init__(self, is_probability: bool) -> None:
        super().__init__()
        self.is_probability = is_probability

    def forward(self, x: Tensor) -> Tensor:
        return x


def is_stock_attention(layer: nn.Layer) -> bool:
    is_attention = isinstance(layer, nn.MultiHeadAttention)
    return is_attention and not has_own_forward(layer, nn.MultiHeadAttention)


def offer_operands(attention: nn.MultiHeadAttention) -> None:
    for name in OPERANDS:
        if not hasattr(attention, name):
            operand = attention.add_sublayer(name, Operand(name == "probability"))
            operand.training = attention.training


def keep_used_operands(attention: nn.MultiHeadAttention) -> None:
    """An attention layer in which no operand got a site stays the stock layer."""
    for name in OPERANDS:
        operand = attention._sub_layers.get(name)
        if isinstance(operand, Operand) and not has_own(operand, "_ports"):
            del attention._sub_layers[name]
        elif isinstance(operand, Operand):
            QuantizedMultiHeadAttention._wrap(attention)


class QuantizedMultiHeadAttention(Wrapper, nn.MultiHeadAttention):
    """Paddle's ``forward`` has no layer between its projections, so this one takes its place."""

    _float_class = nn.MultiHeadAttention
    _precision: Any = None

    @entry_point
    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        attn_mask: Tensor | None = None,
        cache: Any = None,
    ) -> Any:
        inputs = query, query if key is None else key, query if value is None else value
        # The cache keeps float keys and values, so cached and full passes round the same numbers.
        q, k, v, *new_cache = self._prepare_qkv(*inputs, cache)
        q = self._quantized("query", q * self.head_dim**-0.5)
        scores = paddle.matmul(q, self._quantized("key", k), transpose_y=True)
        if attn_mask is not None:
            scores = scores + _convert_attention_mask(attn_mask, scores.dtype)
        is_reduced = self._precision is not None and self._precision.enabled
        weights = self._precision.softmax(scores, -1) if is_reduced else functional.softmax(scores)
        if self.dropout:
            weights = functional.dropout(weights, self.dropout, training=self.training)
        weights = self._quantized("probability", weights)
        heads = paddle.matmul(weights, self._quantized("value", v)).transpose([0, 2, 1, 3])
        y = self.out_proj(heads.reshape([0, 0, self.embed_dim]))
        extras = [weights] * self.need_weights + new_cache
        return (y, *extras) if extras else y

    def _quantized(self, name: str, x: Tensor) -> Tensor:
        operand = self._sub_layers.get(name)
        return operand(x) if isinstance(operand, Operand) else x
