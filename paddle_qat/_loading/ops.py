"""Which ops of a saved program may run, and how each is called.

Only ops that compute are listed, so that a file cannot name one that reads or writes files, calls
Python or talks to other processes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor, _C_ops

from .._paddle.compiling import is_tracing

_PLAIN = """
    abs acos acosh add add_n addmm all amax amin any arange argsort asin asinh assign atan atan2
    atanh batch_norm bicubic_interp bilinear_interp bitwise_and bitwise_not bitwise_or bitwise_xor
    bmm box_coder broadcast_tensors cast ceil celu channel_shuffle conv2d conv3d conv3d_transpose
    cos cosh cumprod deformable_conv depthwise_conv2d distribute_fpn_proposals divide dot einsum
    elementwise_pow elu embedding empty_like equal erf exp expand_as expm1 flatten flip floor
    floor_divide fmax fmin fold full full_batch_size_like gather_nd gelu generate_proposals
    greater_equal greater_than grid_sample group_norm hardshrink hardsigmoid hardswish hardtanh
    index_add index_put index_sample index_select instance_norm isfinite isinf isnan layer_norm
    leaky_relu less_equal less_than linear_interp linspace log log10 log1p log2 log_softmax
    logical_and logical_not logical_or logical_xor logit logsigmoid logsumexp masked_fill
    masked_select matmul matrix_nms max_pool2d_with_index max_pool3d_with_index maximum maxout
    mean_all meshgrid minimum mish multiclass_nms3 multiply mv nearest_interp nms nonzero not_equal
    numel p_norm pixel_shuffle pixel_unshuffle pool3d pow prelu prior_box put_along_axis reciprocal
    relu relu6 remainder repeat_interleave roi_align roi_pool round rrelu rsqrt scatter
    scatter_nd_add selu shape shape64 sigmoid sign silu sin sinh softmax softplus softshrink
    softsign sqrt square stack stanh subtract swish take_along_axis tan tanh tanh_shrink
    temporal_shift thresholded_relu transpose tril trilinear_interp triu trunc unbind unfold
    unstack where yolo_box affine_channel lrn norm shuffle_channel viterbi_decode
"""
# A program holds these settings as operands. Each number is the setting's place in the op's
# function. Names in capitals are lists of integers.
_WITH_SETTINGS = """
    affine_grid OUTPUT_SHAPE=1; argmax axis=1; argmin axis=1; clip min=1 max=2; concat axis=1;
    conv2d_transpose OUTPUT_SIZE=5; cumsum axis=1; depthwise_conv2d_transpose OUTPUT_SIZE=5;
    dropout p=2; empty SHAPE=0; expand SHAPE=1; eye num_rows=0 num_columns=1;
    frobenius_norm AXIS=1; full_like value=1; full_with_tensor SHAPE=1; gather axis=2;
    gaussian SHAPE=0; lp_pool2d KERNEL_SIZE=1; max AXIS=1; mean AXIS=1; min AXIS=1;
    one_hot num_classes=1; pad pad_value=2; pad3d PADDINGS=1; pool2d KERNEL_SIZE=1; prod AXIS=1;
    reshape SHAPE=1; roll SHIFTS=1; scale scale=1; set_value STARTS=1 ENDS=2 STEPS=3;
    set_value_with_tensor STARTS=2 ENDS=3 STEPS=4; slice STARTS=2 ENDS=3; split SECTIONS=1 axis=2;
    split_with_num axis=2; squeeze AXIS=1; strided_slice STARTS=2 ENDS=3 STRIDES=4; sum AXIS=1;
    tile REPEAT_TIMES=1; topk k=1; uniform SHAPE=0 min=2 max=3; unsqueeze AXIS=1;
    crop SHAPE=1 OFFSETS=2; reverse AXIS=1
"""

_FAR = 2**31 - 1
RANDOM = ("dropout", "gaussian", "rrelu", "uniform")

SETTINGS: dict[str, dict[str, tuple[int, bool]]] = {name: {} for name in _PLAIN.split()}
"""For each op that may run: the place of each setting, and whether it is a list."""
for _name, *_pairs in map(str.split, _WITH_SETTINGS.split(";")):
    SETTINGS[_name] = {
        key.lower(): (int(place), key.isupper()) for key, place in (x.split("=") for x in _pairs)
    }


def integers(value: Any) -> Any:
    """A list of sizes that a pass has computed, in the form that an op takes."""
    if is_tracing():
        return paddle.utils.get_int_tensor_list(value) if isinstance(value, list) else value
    items = value if isinstance(value, list) else [value]
    lists = (x.numpy().ravel().tolist() if isinstance(x, Tensor) else [x] for x in items)
    return [int(number) for numbers in lists for number in numbers]


def _arg_extreme(name: str) -> Callable[..., Any]:
    def choose(x: Tensor, axis: Any, keepdim: bool, flatten: bool, dtype: Any) -> Tensor:
        return getattr(paddle, name)(x, None if flatten else axis, keepdim, dtype)

    return choose


def _concat(parts: list[Tensor], axis: Any) -> Tensor:
    """Paddle 2.4 gave a size the shape [1], where Paddle 3 gives it none."""
    return _C_ops.concat([x if x.ndim else x.reshape([1]) for x in parts], axis)


def _stack(parts: list[Tensor], axis: int) -> Tensor:
    is_mixed = {x.ndim for x in parts} == {0, 1}
    return _C_ops.stack([x.reshape([1]) for x in parts] if is_mixed else parts, axis)


def _pool2d(x: Tensor, kernel: Any, *settings: Any) -> Tensor:
    """An adaptive pool saves -1 for an open size that it keeps, which eager mode does not take."""
    if not is_tracing():
        sizes = x.shape[1:3] if settings[4] == "NHWC" else x.shape[2:]
        kernel = [size if width == -1 else width for width, size in zip(kernel, sizes)]
    return _C_ops.pool2d(x, kernel, *settings)


def _slice(x: Tensor, axes: list[int], starts: Any, ends: Any, flags: Any, dropped: Any) -> Tensor:
    """A computed index of -1 is saved as the slice from -1 to 0, which eager mode misreads."""
    if dropped and not is_tracing():
        bounds = zip(axes, starts, ends)
        ends = [x.shape[a] if a in dropped and (s, e) == (-1, 0) else e for a, s, e in bounds]
    return _C_ops.slice(x, axes, starts, ends, flags, dropped)


def _set_value(x: Tensor, *arguments: Any) -> Tensor:
    return _C_ops.set_value_(x.clone(), *arguments)


def _set_value_with_tensor(x: Tensor, *arguments: Any) -> Tensor:
    return _C_ops.set_value_with_tensor_(x.clone(), *arguments)


def _select(index: Tensor, *options: Tensor) -> Tensor:
    if not is_tracing():
        return options[int(index.item())]
    return paddle.static.nn.cond(index.astype("bool"), lambda: options[1], lambda: options[0])


def _affine_channel(x: Tensor, scale: Tensor, bias: Tensor, layout: str) -> Tensor:
    shape = [-1, *[1] * (x.ndim - 2)] if layout == "NCHW" else [-1]
    return x * scale.reshape(shape) + bias.reshape(shape)


def _crop(x: Tensor, shape: Any, offsets: Any) -> Tensor:
    offsets = offsets or [0] * x.ndim
    ends = [_FAR if size == -1 else start + size for start, size in zip(offsets, shape)]
    return paddle.slice(x, list(range(x.ndim)), offsets, ends)


def _lrn(x: Tensor, size: int, k: float, alpha: float, beta: float, layout: str) -> Tensor:
    """The old op sums the squares, where today's function takes their mean."""
    layout = "NHWC" if layout == "NHWC" else "NCHW"
    return paddle.nn.functional.local_response_norm(x, size, alpha * size, beta, k, layout)


def _norm(x: Tensor, axis: int, epsilon: float, is_test: bool) -> Tensor:
    return x / ((x * x).sum(axis, keepdim=True) + epsilon).sqrt()


_OWN: dict[str, Callable[..., Any]] = {
    "affine_channel": _affine_channel,
    "crop": _crop,
    "lrn": _lrn,
    "norm": _norm,
    "reverse": lambda x, axes: paddle.flip(x, axes),
    "shuffle_channel": lambda x, groups: paddle.nn.functional.channel_shuffle(x, groups),
    "argmax": _arg_extreme("argmax"),
    "argmin": _arg_extreme("argmin"),
    "concat": _concat,
    "pool2d": _pool2d,
    "slice": _slice,
    "stack": _stack,
    "select_input": _select,
    "set_value": _set_value,
    "set_value_with_tensor": _set_value_with_tensor,
}


def function_of(op: str) -> Callable[..., Any]:
    """Looked up at each call, since a target catches ops by replacing Paddle's functions."""
    return _OWN.get(op) or getattr(_C_ops, op)


def can_run(op: str) -> bool:
    return op in SETTINGS and (op in _OWN or hasattr(_C_ops, op))
