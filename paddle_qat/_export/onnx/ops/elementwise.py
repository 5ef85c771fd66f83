"""Arithmetic, comparisons, logic and casts."""

from __future__ import annotations

import math

import numpy as np

from ...walk import require
from ..builder import MARKER_OP
from ..graph import (
    Graph,
    Tensor,
)
from ..registry import converts

_SAME_NAME = (
    *("abs", "acos", "acosh", "asin", "asinh", "atan", "atanh", "ceil", "cos", "cosh", "erf"),
    *("exp", "floor", "log", "reciprocal", "sign", "sin", "sinh", "sqrt", "tan"),
)
_BINARY = {
    "divide": "Div",
    "elementwise_pow": "Pow",
    "maximum": "Max",
    "minimum": "Min",
    "multiply": "Mul",
    "subtract": "Sub",
}
_COMPARISONS = {
    "equal": "Equal",
    "greater_equal": "GreaterOrEqual",
    "greater_than": "Greater",
    "less_equal": "LessOrEqual",
    "less_than": "Less",
}
_LOGIC = ("and", "or", "xor", "not")


@converts(*_SAME_NAME)
def same_name(g: Graph, x: Tensor) -> Tensor:
    if g.op in ("ceil", "floor") and not x.is_float:
        return x
    return g.emit(g.op.capitalize(), g.cast(x, g.result_dtype))


@converts(*_BINARY)
def binary(g: Graph, x: Tensor, y: Tensor) -> Tensor:
    if g.op == "multiply" and g.result_dtype == np.bool_:
        return g.emit("And", x, y)
    return g.emit(_BINARY[g.op], g.cast(x, g.result_dtype), g.cast(y, g.result_dtype))


@converts("add")
def add(g: Graph, x: Tensor, y: Tensor) -> Tensor:
    # Integer kernels need the bias inside the Conv or Gemm.
    if x.bias_slot and x.readers == 1 and (bias := _as_bias(y, x, x.bias_slot.axis)):
        g.layer = x.bias_slot.layer
        return x.bias_slot.fill(bias)
    op_type = "Or" if g.result_dtype == np.bool_ else "Add"
    return g.emit(op_type, g.cast(x, g.result_dtype), g.cast(y, g.result_dtype))


def _as_bias(addend: Tensor, product: Tensor, axis: int) -> Tensor | None:
    """The vector behind ``addend``, if that holds one number for each channel of ``product``."""
    channels = product.shape[axis]
    wanted = tuple(channels if index == axis else 1 for index in range(product.rank))
    if channels is None or (1,) * (product.rank - addend.rank) + addend.shape != wanted:
        return None
    if addend.op_type == "Reshape":
        addend = addend.operands[0]
    return addend if addend.shape == (channels,) and addend.dtype == product.dtype else None


@converts("add_n")
def add_n(g: Graph, terms: list[Tensor]) -> Tensor:
    total = terms[0]
    for term in terms[1:]:
        total = g.emit("Add", total, term)
    return total


@converts("scale")
def scale(g: Graph, x: Tensor, factor: Tensor, *, bias: float, bias_after_scale: bool) -> Tensor:
    if bias and not bias_after_scale:
        x = g.emit("Add", x, bias)
    if factor.data is None or factor.data.item() != 1:
        x = g.emit("Mul", x, g.scalar(factor, x.dtype))
    return g.emit("Add", x, bias) if bias and bias_after_scale else x


@converts("remainder")
def remainder(g: Graph, x: Tensor, y: Tensor) -> Tensor:
    if not x.is_float:
        return g.emit("Mod", x, y)
    # For floats ONNX gives the sign of x, and Paddle that of y.
    rest = g.emit("Mod", x, y, fmod=1)
    signs_differ = g.emit("Less", g.emit("Mul", rest, g.emit("Sign", y)), 0)
    return g.emit("Where", signs_differ, g.emit("Add", rest, y), rest)


@converts("floor_divide")
def floor_divide(g: Graph, x: Tensor, y: Tensor) -> Tensor:
    quotient = g.emit("Div", g.emit("Sub", x, remainder(g, x, y)), y)
    return g.emit("Round", quotient) if x.is_float else quotient


@converts("pow")
def power(g: Graph, x: Tensor, *, y: float) -> Tensor:
    require(x.is_float or y == int(y), "a fractional power of integers")
    return g.emit("Pow", x, y)


@converts("square")
def square(g: Graph, x: Tensor) -> Tensor:
    return g.emit("Mul", x, x)


@converts("rsqrt")
def rsqrt(g: Graph, x: Tensor) -> Tensor:
    return g.emit("Reciprocal", g.emit("Sqrt", g.cast(x, g.result_dtype)))


@converts("log2", "log10")
def log_in_base(g: Graph, x: Tensor) -> Tensor:
    # In double precision the powers of the base come out whole, as floor(log2(x)) relies on.
    base = int(g.op.removeprefix("log"))
    return g.emit("Div", g.emit("Log", g.cast(x, "float64")), math.log(base))


@converts("log1p")
def log1p(g: Graph, x: Tensor) -> Tensor:
    return g.emit("Log", g.emit("Add", g.cast(x, "float64"), 1))


@converts("expm1")
def expm1(g: Graph, x: Tensor) -> Tensor:
    return g.emit("Sub", g.emit("Exp", g.cast(x, "float64")), 1)


@converts("logit")
def logit(g: Graph, x: Tensor, *, eps: float) -> Tensor:
    x = g.emit("Clip", x, eps, 1 - eps) if eps else x
    return g.emit("Log", g.emit("Div", x, g.emit("Sub", 1, x)))


@converts("atan2")
def atan2(g: Graph, y: Tensor, x: Tensor) -> Tensor:
    y, x = g.cast(y, "float32"), g.cast(x, "float32")
    slope = g.emit("Where", g.emit("Equal", y, 0), 0, g.emit("Div", y, x))
    # The reciprocal tells -0 from 0.
    is_left, is_below = (
        g.emit("Less", g.emit("Add", g.emit("Reciprocal", v), v), 0) for v in (x, y)
    )
    turn = g.emit("Where", is_below, -math.pi, g.constant(math.pi, "float32"))
    return g.emit("Add", g.emit("Atan", slope), g.emit("Where", is_left, turn, 0))


@converts("round")
def round_half_even(g: Graph, x: Tensor, *, decimals: int) -> Tensor:
    if decimals == 0:
        return g.emit("Round", x) if x.is_float else x
    require(x.is_float, "decimals for integers")
    there, back = ("Mul", "Div") if decimals > 0 else ("Div", "Mul")
    factor = 10.0 ** abs(decimals)
    return g.emit(back, g.emit("Round", g.emit(there, x, factor)), factor)


@converts("trunc")
def trunc(g: Graph, x: Tensor) -> Tensor:
    if not x.is_float:
        return x
    return g.emit("Where", g.emit("Less", x, 0), g.emit("Ceil", x), g.emit("Floor", x))


@converts("clip")
def clip(g: Graph, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return g.emit("Clip", x, g.scalar(low, x.dtype), g.scalar(high, x.dtype))


@converts(*_COMPARISONS)
def compare(g: Graph, x: Tensor, y: Tensor) -> Tensor:
    return g.emit(_COMPARISONS[g.op], *_comparable(g, x, y))


@converts("not_equal")
def not_equal(g: Graph, x: Tensor, y: Tensor) -> Tensor:
    return g.emit("Not", g.emit("Equal", *_comparable(g, x, y)))


def _comparable(g: Graph, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    dtype = _computable(np.result_type(x.dtype, y.dtype))
    return g.cast(x, dtype), g.cast(y, dtype)


def _computable(dtype: np.dtype) -> np.dtype:
    """ONNX Runtime lacks many kernels for bool and the short integers."""
    return np.dtype("int32") if dtype.kind != "f" and dtype.itemsize < 4 else dtype


@converts(*(f"logical_{name}" for name in _LOGIC))
def logical(g: Graph, *inputs: Tensor) -> Tensor:
    return g.emit(g.op.partition("_")[2].capitalize(), *(g.cast(x, bool) for x in inputs))


@converts(*(f"bitwise_{name}" for name in _LOGIC))
def bitwise(g: Graph, *inputs: Tensor) -> Tensor:
    prefix = "" if g.result_dtype == np.bool_ else "Bitwise"
    return g.emit(prefix + g.op.partition("_")[2].capitalize(), *inputs)


@converts("isnan", "isinf")
def is_special(g: Graph, x: Tensor) -> Tensor:
    return g.emit("IsNaN" if g.op == "isnan" else "IsInf", x if x.is_float else g.cast(x, "f4"))


@converts("isfinite")
def isfinite(g: Graph, x: Tensor) -> Tensor:
    return g.emit("Less", g.emit("Abs", x if x.is_float else g.cast(x, "float32")), math.inf)


@converts("where")
def where(g: Graph, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    dtype = _computable(g.result_dtype)
    return g.emit("Where", g.cast(condition, bool), g.cast(x, dtype), g.cast(y, dtype))


@converts("masked_fill")
def masked_fill(g: Graph, x: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    return where(g, mask, value, x)


@converts("cast", ignoring=["dtype"])
def cast(g: Graph, x: Tensor) -> Tensor:
    return g.cast(x, g.result_dtype)


@converts("assign", "share_data_", "share_data")
def identity(g: Graph, x: Tensor, *, paddle_qat_marker: str | None = None) -> Tensor:
    return x if paddle_qat_marker is None else g.emit(MARKER_OP, x, key=paddle_qat_marker)


@converts("assign_out_")
def overwrite(g: Graph, x: Tensor, target: Tensor) -> Tensor:
    return x
