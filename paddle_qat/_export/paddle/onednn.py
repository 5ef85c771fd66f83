"""Forms of a ``.json`` program that the predictor computes right under oneDNN, its CPU default.

The faults that are steered round here are those of Paddle 3.3.1. Each has a test.
"""

from __future__ import annotations

from collections.abc import Callable

import paddle
from paddle.pir import Operation, Value

from ..._paddle.programs import building, with_inner_ops

_CHANNELS_FIRST = {"NHWC": "NCHW", "NDHWC": "NCDHW"}
_WITH_LAYOUT = (
    *("batch_norm", "batch_norm_", "bilinear_interp", "conv2d", "conv2d_transpose", "conv3d"),
    *("conv3d_transpose", "depthwise_conv2d", "depthwise_conv2d_transpose", "nearest_interp"),
    *("pad3d", "pool2d", "pool3d", "prelu"),
)


def steer_round_onednn(program: paddle.static.Program) -> None:
    with building(program):
        for op in with_inner_ops(program.global_block().ops):
            name, attributes = op.name().removeprefix("pd_op."), op.attrs()
            is_last = name in _WITH_LAYOUT and attributes["data_format"] in _CHANNELS_FIRST
            if is_last and attributes.get("mode") != "element":
                _with_channels_first(op)
            if _is_faulty(name, attributes) and op.result(0).dtype.name == "FLOAT32":
                _in_double_precision(op)


def _is_faulty(name: str, attributes: dict[str, object]) -> bool:
    """Resizing does not run at all. An average counts what ``ceil_mode`` adds as padding."""
    if name == "pool2d" and attributes["pooling_type"] == "avg":
        return bool(attributes["ceil_mode"] and not attributes["exclusive"])
    return name in ("bilinear_interp", "nearest_interp")


def _with_channels_first(op: Operation) -> None:
    """The predictor keeps one layout for all tensors, and so mixes the two up."""
    shape, last = op.result(0).shape, op.result(0).ndim - 1
    op.set_str_attr("data_format", _CHANNELS_FIRST[op.attrs()["data_format"]])
    if last > 1:
        _surround(
            op,
            lambda x: x.transpose([0, last, *range(1, last)]),
            [shape[0], shape[-1], *shape[1:-1]],
            lambda y: y.transpose([0, *range(2, last + 1), 1]),
        )


def _in_double_precision(op: Operation) -> None:
    """oneDNN has no kernels for that, so Paddle's own one runs."""
    _surround(op, lambda x: x.cast("float64"), op.result(0).shape, lambda y: y.cast("float32"))


def _surround(
    op: Operation,
    before: Callable[[Value], Value],
    shape: list[int],
    after: Callable[[Value], Value],
) -> None:
    """``shape`` is that of the op's result between the two."""
    paddle.pir.set_insertion_point(op)
    x, y = before(op.operand_source(0)), op.result(0)
    op.operand(0).set_source(x)
    y.set_type(paddle.pir.create_shaped_type(x.type(), shape))
    paddle.pir.set_insertion_point_after(op)
    result = after(y)
    y.replace_all_uses_with(result)
    result.get_defining_op().operand(0).set_source(y)
