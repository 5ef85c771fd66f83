"""How the legacy form spells each op.

Slots and attributes whose names differ only by case and underscores are matched by name.
"""

from __future__ import annotations

from typing import NamedTuple


class Operand(NamedTuple):
    """An operand that is an attribute where it is constant."""

    attribute: str
    tensor_slot: str = ""
    list_slot: str = ""


class Spelling(NamedTuple):
    type: str
    renamed: dict[str, str]
    """Slots and attributes."""
    operands: dict[str, Operand]


def _spelled(type: str, renamed: str = "", **operands: str) -> Spelling:
    pairs = dict(pair.split(":") for pair in renamed.split())
    return Spelling(type, pairs, {key: Operand(*text.split(" ")) for key, text in operands.items()})


_ELEMENTWISE = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "maximum": "max",
    "minimum": "min",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "elementwise_pow": "pow",
}
_SAME = """
    abs assign atan bmm ceil cos elu equal erf exp flip floor gather_nd gelu greater_equal
    greater_than index_sample instance_norm layer_norm less_equal less_than log
    log_softmax logical_and logical_not logical_or matrix_nms multiclass_nms3 not_equal p_norm
    pixel_shuffle pixel_unshuffle prelu reciprocal relu relu6 round rsqrt selu
    sigmoid sign silu sin softmax softplus sqrt square stack swish tanh unstack where
    box_coder index_put temporal_shift yolo_box
"""
_BOUNDS = {
    "starts": "starts StartsTensor StartsTensorList",
    "ends": "ends EndsTensor EndsTensorList",
}
_BATCH_NORM = _spelled("batch_norm", "data_format:data_layout out:Y")

SPELLINGS = {
    **{name: _spelled(name) for name in _SAME.split()},
    **{name: _spelled(f"elementwise_{short}") for name, short in _ELEMENTWISE.items()},
    **{
        name: _spelled(f"reduce_{name}", "keepdim:keep_dim axis:dim dtype:out_dtype", axis="dim")
        for name in ("max", "mean", "min", "prod", "sum")
    },
    **{
        f"{kind}_interp": _spelled(
            f"{kind}_interp_v2", "data_format:data_layout scale_tensor:Scale"
        )
        for kind in ("bicubic", "bilinear", "nearest", "trilinear")
    },
    **{name: _spelled(name) for name in ("conv2d", "conv3d", "depthwise_conv2d")},
    **{
        name: _spelled(name, "x:Input", output_size="output_size")
        for name in ("conv2d_transpose", "depthwise_conv2d_transpose")
    },
    **{name: _spelled(f"arg_{name[3:]}", axis="axis") for name in ("argmax", "argmin")},
    **{name: _spelled("shape") for name in ("shape", "shape64")},
    **{
        name: _spelled(name, "kernel_size:ksize")
        for name in ("max_pool2d_with_index", "max_pool3d_with_index", "pool3d")
    },
    "add_n": _spelled("sum", "inputs:X"),
    "arange": _spelled("range"),
    "batch_norm": _BATCH_NORM,
    "batch_norm_": _BATCH_NORM,
    "cast": _spelled("cast", "dtype:out_dtype"),
    "channel_shuffle": _spelled("shuffle_channel", "groups:group"),  # As Paddle Lite knows it.
    "clip": _spelled("clip", min="min Min", max="max Max"),
    "concat": _spelled("concat", axis="axis AxisTensor"),
    "conv3d_transpose": _spelled("conv3d_transpose", "x:Input"),
    "cumsum": _spelled("cumsum", axis="axis"),
    "embedding": _spelled("lookup_table_v2", "x:Ids weight:W"),
    "expand": _spelled("expand_v2", shape="shape Shape expand_shapes_tensor"),
    "flatten": _spelled("flatten_contiguous_range"),
    "full_batch_size_like": _spelled("fill_constant_batch_size_like"),
    "full_like": _spelled("fill_any_like", value="value"),
    "full_with_tensor": _spelled(
        "fill_constant", value="value ValueTensor", shape="shape ShapeTensor ShapeTensorList"
    ),
    "gather": _spelled("gather", axis="axis Axis"),
    "grid_sample": _spelled("grid_sampler"),
    "group_norm": _spelled("group_norm", "data_format:data_layout"),
    "hardsigmoid": _spelled("hard_sigmoid"),
    "hardswish": _spelled("hard_swish"),
    "hardtanh": _spelled("brelu"),
    "index_add": _spelled("index_add"),
    "index_select": _spelled("index_select", "axis:dim"),
    "leaky_relu": _spelled("leaky_relu", "negative_slope:alpha"),
    "matmul": _spelled("matmul_v2", "transpose_x:trans_x transpose_y:trans_y"),
    "meshgrid": _spelled("meshgrid", "inputs:X"),
    "mish": _spelled("mish", "lambda:threshold"),
    "nonzero": _spelled("where_index"),
    "numel": _spelled("size", "x:Input size:Out"),
    "pad3d": _spelled("pad3d", "pad_value:value", paddings="paddings Paddings"),
    "pool2d": _spelled("pool2d", kernel_size="ksize"),
    "pow": _spelled("pow", "y:factor"),
    "prior_box": _spelled("prior_box"),
    "reshape": _spelled("reshape2", shape="shape Shape ShapeTensor"),
    "rnn": _spelled("rnn", "x:Input"),
    "roll": _spelled("roll", shifts="shifts ShiftsTensor"),
    "scale": _spelled("scale", scale="scale ScaleTensor"),
    "scatter": _spelled("scatter", "index:Ids"),
    "slice": _spelled("slice", **_BOUNDS),
    "split": _spelled("split", sections="sections  SectionsTensorList", axis="axis AxisTensor"),
    "split_with_num": _spelled("split", axis="axis AxisTensor"),
    "squeeze": _spelled("squeeze2", axis="axes"),
    "strided_slice": _spelled(
        "strided_slice", "x:Input", strides="strides StridesTensor StridesTensorList", **_BOUNDS
    ),
    "tile": _spelled("tile", repeat_times="repeat_times RepeatTimes repeat_times_tensor"),
    "topk": _spelled("top_k_v2", k="k K"),
    "transpose": _spelled("transpose2", "perm:axis"),
    "unbind": _spelled("unbind", "input:X"),
    "unpool": _spelled("unpool", "padding:paddings", output_size="output_size"),
    "unpool3d": _spelled("unpool3d"),
    "unsqueeze": _spelled("unsqueeze2", axis="axes AxesTensor AxesTensorList"),
}
