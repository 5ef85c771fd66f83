"""What a runtime's kernels cost, in nanoseconds. Placement compares float with integers by these.

They are constants, so every machine places alike. ``benchmarks/kernel_costs.py`` holds them against
the processor that it runs on.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple


class Product(NamedTuple):
    """The shape of a convolution. A Linear or a matmul has one tap."""

    inputs: int
    outputs: int
    taps: int = 1
    groups: int = 1

    @property
    def is_depthwise(self) -> bool:
        return self.inputs == self.outputs == self.groups > 1

    @property
    def weights(self) -> int:
        return self.inputs * self.outputs * self.taps // self.groups


class KernelCost(NamedTuple):
    """The time for one position of one group's result."""

    fixed: float
    per_tap: float
    per_output: float
    per_product: float
    block: int
    """It computes so many outputs at a time..."""
    least: int = 0
    """...and no sooner than so many."""

    def time(self, inputs: int, outputs: int, taps: int) -> float:
        outputs = max(-(-outputs // self.block) * self.block, self.least)
        each = self.per_output + self.per_product * inputs * taps
        return self.fixed + self.per_tap * taps + outputs * each


class Pair(NamedTuple):
    in_float: float
    on_integers: float


@dataclass(frozen=True, eq=False)
class Costs:
    float_dense: KernelCost
    float_depthwise: KernelCost
    ragged_float_dense: KernelCost
    ragged_float_depthwise: KernelCost
    """These two are for inputs whose number is no multiple of 4."""
    dense: KernelCost
    depthwise: KernelCost
    grouped: KernelCost
    ragged_dense: KernelCost
    ragged_depthwise: KernelCost
    """These two are for numbers of channels that fill no block, and that export cannot pad."""
    per_leftover: float
    """For each tap of each channel of such a depthwise kernel beyond a multiple of 8."""
    per_weight: Pair
    """To read it from memory, once in a run."""
    per_value: dict[str, Pair]
    """By an op's name. A gate's rescaling, which is a depthwise kernel, comes on top."""
    unfused: float
    """For each value of a float hardswish that no convolution takes in."""
    per_piece: float
    """For each position of each operand of an integer concat."""
    quantize: float
    dequantize: float
    relayout: float
    """These three are for each value. Integer convolutions have another layout than float ones."""
    per_conversion: float
    least_saving: float
    """A model that would gain less stays on integers: its example is too small to judge by."""

    def product(self, shape: Product, is_padded: bool = True) -> Pair:
        """For one position of the result."""
        inputs, outputs, taps, groups = shape
        if shape.is_depthwise:
            integers = self.depthwise.time(1, outputs, taps)
            if not is_padded and outputs % self.depthwise.block:
                integers = self.ragged_depthwise.time(1, outputs, taps)
                integers += self.per_leftover * taps * (outputs % 8)
            floats = self.ragged_float_depthwise if inputs % 4 else self.float_depthwise
            return Pair(floats.time(1, outputs, taps), integers)
        width = inputs // groups
        floats = self.ragged_float_dense if width > 8 and width % 4 else self.float_dense
        is_square = groups > 1 and inputs == outputs
        # The runtime itself joins float groups that are narrower than a block.
        joined = max(floats.block // width, 1) if is_square and floats.block % width == 0 else 1
        in_float = floats.time(width * joined, outputs // groups * joined, taps) * groups / joined
        if is_padded and is_square and self.grouped.block % width == 0:
            padded = -(-inputs // self.grouped.block) * self.grouped.block
            shape = Product(padded, padded, taps, padded // width)
        if (count := self.pixels_to_pack(shape)) > 1:
            side = math.isqrt(taps)
            packed = Product(inputs, outputs * count, side * (side + count - 1))
            return Pair(in_float, self._on_integers(packed, is_padded) / count)
        merged = shape._replace(groups=shape.groups // self.groups_to_merge(shape))
        return Pair(in_float, self._on_integers(merged, is_padded))

    def _on_integers(self, shape: Product, is_padded: bool = True) -> float:
        inputs, outputs = shape.inputs // shape.groups, shape.outputs // shape.groups
        is_ragged = inputs == 1 or (not is_padded and (outputs % 8 or (inputs > 8 and inputs % 4)))
        kernel = (
            self.grouped if shape.groups > 1 else self.ragged_dense if is_ragged else self.dense
        )
        return shape.groups * kernel.time(-(-inputs // 4) * 4, outputs, shape.taps)

    def groups_to_merge(self, shape: Product) -> int:
        """How many of an integer convolution's groups export makes one of."""
        if shape.inputs // shape.groups % 2:
            return 1
        counts = (count for count in range(1, shape.groups + 1) if shape.groups % count == 0)
        return min(
            counts, key=lambda n: self._on_integers(shape._replace(groups=shape.groups // n))
        )

    def pixels_to_pack(self, shape: Product) -> int:
        """For how many pixels at once export has an integer convolution with a window compute."""
        count = self.dense.block // shape.outputs
        is_wide = shape.groups == 1 < shape.taps and shape.inputs % 4 == 0
        fills_block = count * shape.outputs == self.dense.block
        return (
            count
            if is_wide and fills_block and shape.inputs >= self.dense.block and count > 2
            else 1
        )


# ONNX Runtime 1.32 on one thread of an AMD Zen 3, with AVX2. VNNI halves the time of a dense
# integer product, so that time is the mean of Zen 3's and Zen 4's.
ONNX_RUNTIME_COSTS = Costs(
    float_dense=KernelCost(0, 0.7, 0.09, 0.0205, block=8, least=14),
    float_depthwise=KernelCost(0, 0, 0.15, 0.037, block=8),
    ragged_float_dense=KernelCost(0, 3, 0.25, 0.0215, block=1),
    ragged_float_depthwise=KernelCost(0, 0, 0.3, 0.2, block=1),
    dense=KernelCost(1, 1, 0.16, 0.0077, block=16),
    depthwise=KernelCost(5, 0.55, 0.17, 0.04, block=16),
    grouped=KernelCost(4, 4, 0.16, 0.0077, block=16),
    ragged_dense=KernelCost(5, 2, 0.22, 0.0086, block=16),
    ragged_depthwise=KernelCost(5, 0.55, 0.3, 0.065, block=1),
    per_leftover=0.9,
    per_weight=Pair(0.075, 0.027),
    per_value={
        "add": Pair(0.08, 0.09),
        "avg_pool": Pair(0.06, 0.06),
        "concat": Pair(0.35, 0.05),
        "hardsigmoid": Pair(0.2, 0.1),
        "hardswish": Pair(0.15, 0.25),
        "leaky_relu": Pair(0.05, 0.3),
        "multiply": Pair(0.35, 0.27),
        "scale": Pair(0.3, 0.09),
        "sigmoid": Pair(0.4, 0.33),
        "swish": Pair(0.6, 0.6),
    },
    unfused=0.4,
    per_piece=3,
    quantize=0.35,
    dequantize=0.2,
    relayout=0.28,
    per_conversion=1000,
    least_saving=15_000,
)
