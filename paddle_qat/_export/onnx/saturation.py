"""Which layers can have signed 8-bit weights, which are the fast ones.

x86 without VNNI adds each two neighbouring uint8 * int8 products in 16 bits, and saturates. That
takes two large weights of one sign and two large inputs, so in most layers it hardly happens.
Its kernel for unsigned weights is slower, and exact.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy import ndarray

from .values import array_of, attributes_of, constant_of, operand, producer_of

_POSITIONS = 512
_WEIGHTS_TRIED = 1 << 19
_VALUES_AT_ONCE = 1 << 23
_HARMLESS = 0.5
"""The error of saturation, over that of rounding the layer's input."""
_RANGE_OVER_MEAN = 8.0
"""Of the made-up inputs. Their magnitudes are exponential, and one in 3,000 is out of range."""


class _Product(NamedTuple):
    weight: str
    rows: ndarray
    """``[groups, outputs, taps, channels]``: the last two in the order of the kernel's sum."""
    input: str | None
    """None inside a branch or a loop, where it cannot be looked at."""
    channel_axis: int
    zero_point: int


def saturating_weights(
    model: ir.Model,
    sum_bits: int,
    run: Callable[[list[str]], list[ndarray]],
    pairs_channels: bool = False,
) -> list[str]:
    """The signed weights that would lose accuracy. ``run`` gives tensors on some inputs.

    Those inputs may be noise that leaves deep layers quiet, so made-up ones are tried as well.
    """
    products, random = risky_products(model, sum_bits), np.random.default_rng(0)
    names = [product.input for product in products if product.input]
    inputs, found = dict(zip(names, run(names) if names else ())), []
    for product in products:
        if product.input is None:
            found.append(product.weight)
            continue
        x = inputs[product.input]
        x = np.moveaxis(x, product.channel_axis, -1).reshape(-1, x.shape[product.channel_axis])
        seen = x[random.permutation(len(x))[:_POSITIONS]]
        made_up = _made_up(product.zero_point, x.shape[1], random)
        rows, samples = product.rows, [seen, made_up]
        if pairs_channels and rows.shape[3] % 2:  # The last channel of a group has no partner.
            samples = [each.reshape(len(each), len(rows), -1)[..., :-1] for each in samples]
            rows, samples = rows[..., :-1], [each.reshape(len(each), -1) for each in samples]
        if any(_harm(rows, each, sum_bits) > _HARMLESS for each in samples):
            found.append(product.weight)
    return list(dict.fromkeys(found))


def with_exact_sums(model: ir.Model, sum_bits: int) -> ir.Model:
    """The model as VNNI computes it, on any processor. It is changed in place."""
    make_unsigned(model, [product.weight for product in risky_products(model, sum_bits)])
    return model


def risky_products(model: ir.Model, sum_bits: int) -> list[_Product]:
    return [each for each in _products(model) if _has_large_pairs(each.rows, sum_bits)]


def can_saturate(conv: ir.Node, sum_bits: int) -> bool:
    """Of an integer convolution, on any input. Weights that ops unpack have 4 bits at most."""
    weight = producer_of(conv.inputs[1], "DequantizeLinear")
    levels = array_of(operand(weight)) if weight else None
    is_signed = levels is not None and levels.dtype == np.int8
    return levels is not None and is_signed and _has_large_pairs(_rows(conv, levels), sum_bits)


def _has_large_pairs(rows: ndarray, sum_bits: int) -> bool:
    return bool(np.abs(np.add(*_pairs(rows))).max(initial=0) > (2 ** (sum_bits - 1) - 1) // 255)


def _pairs(rows: ndarray) -> tuple[ndarray, ndarray]:
    weights = rows.reshape(rows.shape[0] * rows.shape[1], rows[0, 0].size).astype(np.int16)
    return weights[:, 0 : weights.shape[1] - 1 : 2], weights[:, 1::2]


def make_unsigned(model: ir.Model, names: list[str]) -> None:
    for name in dict.fromkeys(names):
        weight = model.graph.initializers[name]
        readers = (node for node in weight.consumers() if node.op_type == "DequantizeLinear")
        for value in (weight, *(operand(node, 2) for node in readers)):
            moved = constant_of(value).astype(np.int16) + 128
            value.const_value, value.dtype = ir.tensor(moved.astype(np.uint8)), ir.DataType.UINT8


def _products(model: ir.Model) -> Iterator[_Product]:
    for node in model.graph.all_nodes():
        if node.op_type not in ("Conv", "Gemm", "MatMul"):
            continue
        x, weight = (producer_of(value, "DequantizeLinear") for value in node.inputs[:2])
        levels = array_of(operand(weight)) if weight else None
        if x is None or weight is None or levels is None or levels.dtype != np.int8:
            continue
        zero_point, rows = constant_of(operand(x, 2)), _rows(node, levels)
        # A depthwise kernel widens each product first.
        is_depthwise = len(rows) > 1 and rows.shape[1] == rows.shape[3] == 1
        if zero_point.dtype == np.uint8 and not is_depthwise:
            source = operand(x).name if x.graph is model.graph else None
            axis = 1 if node.op_type == "Conv" else -1
            yield _Product(str(operand(weight).name), rows, source, axis, int(zero_point))


def _rows(node: ir.Node, weight: ndarray) -> ndarray:
    attributes = attributes_of(node)
    if node.op_type != "Conv":
        return (weight if attributes.get("transB") else weight.T)[None, :, None, :]
    groups = attributes.get("group", 1)
    return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1).swapaxes(2, 3)


def _made_up(zero_point: int, channels: int, random: np.random.Generator) -> ndarray:
    shape = _POSITIONS, channels
    room = np.where(random.random(shape) < 0.5, -zero_point, 255 - zero_point)
    return zero_point + room * np.minimum(random.exponential(1 / _RANGE_OVER_MEAN, shape), 1)


def _harm(rows: ndarray, x: ndarray, sum_bits: int) -> float:
    """One position stands for all the taps of a window, which overstates it a little."""
    rows = rows[:, :: 1 + rows.size // _WEIGHTS_TRIED]
    _, outputs, _, channels = rows.shape
    limit = 2 ** (sum_bits - 1) - 1
    first, second = (side.astype(np.float32) for side in _pairs(rows))
    row, pair = np.nonzero(np.abs(first + second) * 255 > limit)
    if not len(row) or not len(x):
        return 0.0
    columns = [row // outputs * channels + (2 * pair + side) % channels for side in (0, 1)]
    row_starts, squares = np.flatnonzero(np.diff(row, prepend=-1)), 0.0
    for part in np.array_split(x.astype(np.float32), 1 + len(x) * len(row) // _VALUES_AT_ONCE):
        sums = part[:, columns[0]] * first[row, pair] + part[:, columns[1]] * second[row, pair]
        lost = np.add.reduceat(sums - sums.clip(-limit, limit), row_starts, axis=1)
        squares += float(np.square(lost, dtype=np.float64).sum())
    rounding = float(np.square(rows, dtype=np.float64).sum()) / 12
    return float(np.sqrt(squares / len(x) / rounding))
