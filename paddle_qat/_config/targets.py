"""Targets: what a runtime can do on integers, as plain data."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from paddle import nn

from .costs import ONNX_RUNTIME_COSTS, Costs


@dataclass(frozen=True)
class Target:
    name: str
    number: int
    """What stands for it in a checkpoint."""
    revision: int
    """Of its sites. A checkpoint holds this too, so raise it, and migrate, when they change."""

    recipes: tuple[str, ...]
    weight_bits: range
    activation_bits: range
    zero_points: Literal["any", "none"]

    integer_layers: tuple[type, ...]
    integer_ops: tuple[str, ...]
    """Names from the op table. ``"scale"`` stands for any scale and shift by a scalar."""
    float_results: tuple[str, ...]
    """The kinds of op whose integer kernel can return float. A Linear is a matmul."""
    adds_residuals: bool
    """Whether its only sums are those that a convolution makes with its own unrounded result."""
    one_grid_per_tensor: bool
    """Whether all readers of a tensor get it rounded, once one of them does."""
    fused_ops: tuple[str, ...]
    """What an integer kernel does on the way out, so that only their result is rounded."""
    gates: tuple[tuple[str, str], ...]
    """Activations that it runs as ``x * gate(x)``, each with its gate, which is rounded too."""
    gate_bits: int
    shared_scales: tuple[str, ...]
    """Ops whose operands are made on the grid of their result."""
    costs: Costs | None
    """With them, regions in which its float kernels are faster stay float."""
    rounds_bias: bool
    """Whether a bias is int32, in steps of the product of the input's and the weight's scale."""

    integer_kernels: tuple[str, ...]
    """What the runtime calls the kernels of ``integer_layers`` once it has optimised a file."""
    pair_sum_bits: int | None
    """On some of its processors, two products by signed weights are added in so many bits."""
    pairs_channels: bool
    """Whether both products of such a pair are of one position of the kernel."""
    halves_weights: bool
    """Whether it stretches each channel of a weight to the highest level and, on some processors,
    halves those levels for its pair sums. Only even ones are then exact on all."""
    writer: str
    """The class that writes and runs its files, as ``module:name`` within ``_export``."""
    extra: str | None
    """The package's extra that this needs."""
    is_general: bool
    """Whether its grids suit any file, so that a model may be saved in the other forms too."""
    opset: int | None
    """That of its ONNX files, or ``None`` if it reads Paddle's own."""

    @property
    def rounds_outputs(self) -> bool:
        """Whether a convolution runs on integers only if its result is integers too."""
        return "convolution" not in self.float_results

    def __reduce__(self) -> tuple[object, ...]:
        return _named, (self.name,)


ONNX_RUNTIME = Target(
    name="onnxruntime",
    number=1,
    revision=2,
    recipes=("default", "paddle", "tensorflow", "transformer"),
    weight_bits=range(1, 9),
    activation_bits=range(2, 9),
    zero_points="any",
    integer_layers=(nn.Conv1D, nn.Conv2D, nn.Conv3D, nn.Linear),
    integer_ops=(
        *("add", "multiply", "scale", "concat", "avg_pool", "matmul"),
        *("hardsigmoid", "sigmoid", "leaky_relu"),
    ),
    float_results=("matmul",),
    adds_residuals=False,
    one_grid_per_tensor=False,
    fused_ops=("relu", "relu6", "clip"),
    gates=(("hardswish", "hardsigmoid"), ("swish", "sigmoid")),
    gate_bits=8,
    shared_scales=("concat",),
    costs=ONNX_RUNTIME_COSTS,
    rounds_bias=True,
    integer_kernels=(
        *("ConvInteger", "DynamicQuantizeMatMul", "MatMulInteger", "MatMulIntegerToFloat"),
        *("MatMulNBits", "QGemm", "QLinearConv", "QLinearMatMul"),
    ),
    pair_sum_bits=16,
    pairs_channels=False,
    halves_weights=False,
    writer="onnx.onnx_runtime:OnnxRuntimeFormat",
    extra="onnx",
    is_general=True,
    opset=21,
)

# It takes activations, scales and shifts into the convolution in front of them, in float.
OPENVINO = replace(
    ONNX_RUNTIME,
    name="openvino",
    number=2,
    revision=1,
    recipes=("default", "paddle", "tensorflow"),
    integer_ops=("add", "concat", "matmul"),
    float_results=("add", "convolution", "matmul"),
    adds_residuals=True,
    gates=(),
    costs=None,
    rounds_bias=False,
    integer_kernels=("Convolution", "Deconvolution", "FullyConnected", "MatMul"),
    pairs_channels=True,
    writer="onnx.other_runtimes:OpenVinoFormat",
    extra="openvino",
    is_general=False,
)

TENSORRT = replace(
    OPENVINO,
    name="tensorrt",
    number=3,
    recipes=("default", "paddle"),
    zero_points="none",
    integer_kernels=(),
    pair_sum_bits=None,
    writer="onnx.other_runtimes:TensorRTFormat",
    extra="onnx",
    opset=17,
)

# It takes the ranges from the file and rounds again by itself, always to 8 bits. Unsigned inputs
# would saturate its sums on x86 without VNNI, and Paddle Lite has none.
PADDLE = replace(
    TENSORRT,
    name="paddle",
    number=4,
    revision=3,
    weight_bits=range(8, 9),
    activation_bits=range(8, 9),
    integer_layers=(nn.Conv1D, nn.Conv2D, nn.Linear),
    integer_ops=("add", "concat"),
    float_results=("convolution", "matmul"),
    one_grid_per_tensor=True,
    fused_ops=("relu", "relu6"),
    integer_kernels=("conv2d", "fused_conv2d"),
    halves_weights=True,
    writer="paddle.legacy_format:LegacyFormat",
    extra=None,
    opset=None,
)

TARGETS = {target.name: target for target in (ONNX_RUNTIME, PADDLE, OPENVINO, TENSORRT)}


def _named(name: str) -> Target:
    return TARGETS[name]
