"""Forms of a ``.json`` program that the predictor computes right under oneDNN, its CPU default.

The faults that are worked around here are those of Paddle 3.3.1. Each has a test.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable

import paddle
from paddle.pir import Operation, Value

from ..._paddle.programs import building, with_inner_ops
from ..capture import op_name

_CHANNELS_FIRST = {"NHWC": "NCHW", "NDHWC": "NCDHW"}
_WITH_LAYOUT = (
    *("batch_norm", "batch_norm_", "bilinear_interp", "conv2d", "conv2d_transpose", "conv3d"),
    *("conv3d_transpose", "depthwise_conv2d", "depthwise_conv2d_transpose", "nearest_interp"),
    *("pad3d", "pool2d", "pool3d", "prelu"),
)


class Avoidance(enum.IntEnum):
    """Which ops are kept from oneDNN. Each step is slower, and is for files that fail without."""

    KNOWN_FAULTS = 0
    INSIDE_BLOCKS = 1
    ALL = 2


def avoid_onednn_faults(program: paddle.static.Program, avoidance: Avoidance) -> None:
    top = program.global_block()
    with building(program):
        for op in with_inner_ops(top.ops):
            name, attributes = op_name(op), op.attrs()
            is_last = name in _WITH_LAYOUT and attributes["data_format"] in _CHANNELS_FIRST
            if is_last and attributes.get("mode") != "element":
                _with_channels_first(op)
            if name == "leaky_relu":
                _spell_out_leaky_relu(op, attributes["negative_slope"])
        for op in with_inner_ops(top.ops):
            name = op_name(op)
            needed = Avoidance.ALL if op.get_parent_block() == top else Avoidance.INSIDE_BLOCKS
            if _is_faulty(name, op.attrs()) or (avoidance >= needed and name in _onednn_ops()):
                _in_double_precision(op)


@functools.cache
def _onednn_ops() -> set[str]:
    """Those that have a kernel of oneDNN, and one of Paddle's own in double precision."""
    kernels = paddle.base.core._get_registered_phi_kernels()
    return {
        name
        for name, keys in kernels.items()
        if any("ONEDNN" in key for key in keys)
        and any("CPU" in key and "float64" in key for key in keys)
    } - {"cast", "full", "shape", "shape64"} | {"batch_norm_"}


def _spell_out_leaky_relu(op: Operation, slope: float) -> None:
    """The pass that takes it into a convolution crashes."""
    paddle.pir.set_insertion_point(op)
    x = op.operand_source(0)
    op.result(0).replace_all_uses_with(paddle.where(x > 0, x, x * slope))
    op.get_parent_block().remove_op(op)


def _is_faulty(name: str, attributes: dict[str, object]) -> bool:
    """Resizing does not run at all. An average counts what ``ceil_mode`` adds as padding."""
    if name == "pool2d" and attributes["pooling_type"] == "avg":
        return bool(attributes["ceil_mode"] and not attributes["exclusive"])
    return name in ("bilinear_interp", "nearest_interp")


def _with_channels_first(op: Operation) -> None:
    """The predictor keeps one layout for all tensors, and so mixes the two up."""
    y, last = op.result(0), op.result(0).ndim - 1
    op.set_str_attr("data_format", _CHANNELS_FIRST[op.attrs()["data_format"]])
    if last > 1:
        x = _insert_before(op, 0, lambda x: x.transpose([0, last, *range(1, last)]))
        y.set_type(
            paddle.pir.create_shaped_type(x.type(), [y.shape[0], y.shape[-1], *y.shape[1:-1]])
        )
        _insert_after(op, lambda y: y.transpose([0, *range(2, last + 1), 1]))


def _in_double_precision(op: Operation) -> None:
    """oneDNN has no kernels for that, so Paddle's own one runs."""

    def is_single(x: Value) -> bool:
        return x.initialized() and x.is_dense_tensor_type() and x.dtype.name == "FLOAT32"

    operands = op.operands_source()
    if not (operands and is_single(operands[0]) and is_single(op.result(0))):
        return
    is_resize = op.name().endswith("_interp")  # Its other operands are sizes and factors.
    for index in (i for i, x in enumerate(operands[: 1 if is_resize else None]) if is_single(x)):
        x = _insert_before(op, index, lambda x: x.cast("float64"))
    for y in filter(is_single, op.results()):
        y.set_type(paddle.pir.create_shaped_type(x.type(), y.shape))
    _insert_after(op, lambda y: y.cast("float32"))


def _insert_before(op: Operation, index: int, function: Callable[[Value], Value]) -> Value:
    paddle.pir.set_insertion_point(op)
    op.operand(index).set_source(x := function(op.operand_source(index)))
    return x


def _insert_after(op: Operation, function: Callable[[Value], Value]) -> None:
    paddle.pir.set_insertion_point_after(op)
    result = function(y := op.result(0))
    y.replace_all_uses_with(result)
    result.get_defining_op().operand(0).set_source(y)
