"""Targets: what a runtime can do on integers, as plain data."""

from __future__ import annotations

from dataclasses import dataclass

from paddle import nn


@dataclass(frozen=True)
class Target:
    name: str
    number: int
    """What stands for it in a checkpoint."""
    revision: int
    """Of its placement. A checkpoint holds this too, so raise it when sites move."""

    recipes: tuple[str, ...]
    weight_bits: range
    activation_bits: range

    integer_layers: tuple[type, ...]
    integer_ops: tuple[str, ...]
    """Names from the op table. ``"scale"`` stands for any scale and shift by a scalar."""
    float_results: tuple[str, ...]
    """The kinds of product whose integer kernel can return float. A Linear is a matmul."""
    fused_ops: tuple[str, ...]
    """What an integer kernel does on the way out, so that only their result is rounded."""
    gates: tuple[tuple[str, str], ...]
    """Activations that it runs as ``x * gate(x)``, each with its gate, which is rounded too."""
    gate_bits: int
    shared_scales: tuple[str, ...]
    """Ops whose operands are made on the grid of their result."""
    rounds_bias: bool
    """Whether a bias is int32, in steps of the product of the input's and the weight's scale."""

    integer_kernels: tuple[str, ...]
    """What the runtime calls the kernels of ``integer_layers`` once it has optimised a file."""
    pair_sum_bits: int | None
    """On some of its processors, two products by signed weights are added in so many bits."""

    def __reduce__(self) -> tuple[object, ...]:
        return _named, (self.name,)


ONNX_RUNTIME = Target(
    name="onnxruntime",
    number=1,
    revision=1,
    recipes=("default", "paddle", "tensorflow"),
    weight_bits=range(1, 9),
    activation_bits=range(2, 9),
    integer_layers=(nn.Conv1D, nn.Conv2D, nn.Conv3D, nn.Linear),
    integer_ops=(
        *("add", "multiply", "scale", "concat", "avg_pool", "matmul"),
        *("hardsigmoid", "sigmoid", "leaky_relu"),
    ),
    float_results=("matmul",),
    fused_ops=("relu", "relu6", "clip"),
    gates=(("hardswish", "hardsigmoid"), ("swish", "sigmoid")),
    gate_bits=8,
    shared_scales=("concat",),
    rounds_bias=True,
    integer_kernels=(
        *("ConvInteger", "DynamicQuantizeMatMul", "MatMulInteger", "MatMulIntegerToFloat"),
        *("QGemm", "QLinearConv", "QLinearMatMul"),
    ),
    pair_sum_bits=16,
)

TARGETS = {target.name: target for target in (ONNX_RUNTIME,)}


def _named(name: str) -> Target:
    return TARGETS[name]
