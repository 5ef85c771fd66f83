"""Reshapes, indexing, padding and tensor creation against eager Paddle."""

import paddle
import paddle.nn.functional as F
import pytest
from onnx_parity import FIXED_IMAGE, IMAGE, IMAGE_NHWC, SEQUENCE, VOLUME, cases, check, op_types
from versions import case_after_paddle_3_0

INDEX = paddle.to_tensor([3, 0, 1])


def size(x, axis):
    return paddle.shape(x)[axis]


@cases(
    {
        "reshape": lambda x: (
            x.reshape([0, 2, 2, -1]), x.reshape([size(x, 0), -1, 4]),
            x.reshape([size(x, 3), size(x, 0) * 2, -1]), x.flatten().reshape(paddle.shape(x)),
        ),
        "flatten": lambda x: (x.flatten(1), x.flatten(0, 1), x.flatten(1, 2), x.sum().flatten()),
        "squeeze": lambda x: (x[:, :1].squeeze(1), x.squeeze(1), x.unsqueeze([0, -1]).squeeze(0)),
        "unsqueeze": lambda x: (x.unsqueeze([1, 1]), x.unsqueeze([3, 0]), x.unsqueeze([-1, -2])),
        "transpose": lambda x: (x.transpose([0, 3, 1, 2]), x.moveaxis(1, -1)),
        "join": lambda x: (paddle.concat([x, x * 2], -2), paddle.stack([x, -x], -1)),
        "split": lambda x: (x.split([1, -1, 2], 2), x.chunk(2, 1), x.split([1, 3], -3)),
        "unbind": lambda x: (x.unbind(1), paddle.unstack(x, -3)),
        "expand": lambda x: (
            x[:, :1].expand([2, -1, 3, -1, -1]), x[:1].expand_as(x),
            x[0, 0, 0, 0].expand([size(x, 0), 2]), paddle.broadcast_tensors([x[:1], x[:, :1]]),
        ),
        "tile": lambda x: (x.tile([2, 1]), x.tile([2, 1, 1, 1, 2]), x.tile([size(x, 0), 1, 1])),
        "sizes": lambda x: (paddle.shape(x), paddle.shape(x)[1:], x.numel(), size(x, -1) * 2),
        "slice": lambda x: (x[0], x[:, -1], x[..., 1:-2], x[:, None, :, 2], x[..., : size(x, 0)]),
        "computed index": case_after_paddle_3_0(
            "cannot trace a computed index behind an ellipsis",
            lambda x: (x[:, size(x, 0) - 3], x[..., -size(x, 0)]),
        ),
        "strides": lambda x: (
            x[:, :, ::2, 1::3], x[..., ::-1], x[..., 4:1:-2], x[..., :-4:-1], x[..., 3::-1],
            x[..., 4:-1:-1], x[:, 1, ::2], paddle.strided_slice(x, [2], [-1], [-99], [-2]),
        ),
        "tensor index": lambda x: (x[:, INDEX], x[:, INDEX, INDEX], x[:, [1, 2]]),
        "mask": lambda x: (x[x > 1], paddle.nonzero(x > 1), x.masked_select(x[:1] > 0)),
        "gather": lambda x: (
            paddle.gather(x, INDEX, 2), paddle.gather(x, INDEX[:, None], 1),
            x.index_select(INDEX, 3), paddle.gather_nd(x, paddle.to_tensor([[1, 3], [0, 2]])),
        ),
        "take": lambda x: (
            x.take_along_axis(x.argsort(2)[:, :, :3], 2, broadcast=False),
            paddle.index_sample(x[0, 0], x[0, 0].argsort(1)),
        ),
        "scatter": lambda x: paddle.scatter_nd_add(x, paddle.to_tensor([[1, 2]]), x[0, :1]),
        "flip and roll": lambda x: (x.flip([1, -1]), x.roll([2, -3], [2, 3]), x.roll(5)),
        "repeat": lambda x: x.repeat_interleave(2, 2),
        "triangles": lambda x: (x.tril(1), x.triu(-2), (x > 0).tril()),
        "fills": lambda x: (
            paddle.full([size(x, 0), 2], 1.5), paddle.zeros(paddle.shape(x), "int32"),
            paddle.full_like(x, 3, "int64"), paddle.ones([40, 40], "bool"),
            paddle.full([2], x.max()), paddle.to_tensor([[1, 2**40 + 1]]),
        ),
        "ranges": lambda x: (
            paddle.arange(size(x, 2)), paddle.arange(0.5, 3.0, 0.3),
            paddle.arange(9, 1, -2, "int32"),
            paddle.linspace(-1, 2, size(x, 3).cast("int32")), paddle.eye(3, 4),
        ),
        "meshgrid": lambda x: paddle.meshgrid(x[0, 0, 0], x[0, 0, :, 0]),
        "one_hot": lambda x: F.one_hot(x.argmax(1), 5),
        "pad every axis": lambda x: F.pad(x, [0, 1, 2, 0, 1, 1, 0, 3], value=2.0),
        "pad to a multiple": lambda x: F.pad(
            x, paddle.stack([-size(x, 3) % 4, size(x, 0)] * 2).cast("int32")
        ),
    }
)  # fmt: skip
@pytest.mark.parametrize("shape", [IMAGE, FIXED_IMAGE], ids=["dynamic", "fixed"])
def test_shape_op(case, shape):
    check(case, shape)


def test_assignment_to_slices():
    def decode(x):
        y = x * 2
        before = y + 1
        y[:, 1] = 3.0
        y[:, 2:4, ::2] = x[:, :2, ::2].exp()
        y[..., -1] = x[0, 0, :, 0]
        y[y > 4] = -1.0
        return before, y

    check(decode, IMAGE)


@pytest.mark.parametrize("span", [slice(0, 2), slice(1, -1), slice(2, 99)], ids=str)
def test_assignment_to_a_run_of_channels_is_a_concat(span):
    def shortcut(x):
        y = x * 2
        y[:, span] += x[:, span].exp()
        z = y + 1
        z[:, span] = x[0, :1]
        return y, z

    assert "ScatterElements" not in op_types(check(shortcut, IMAGE))


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
@pytest.mark.parametrize(
    ("data_format", "shape", "pads"),
    [
        ("NCL", SEQUENCE, [2, 1]),
        ("NLC", SEQUENCE, [2, 1]),
        ("NCHW", IMAGE, [1, 2, 3, 0]),
        ("NHWC", IMAGE_NHWC, [1, 2, 3, 0]),
        ("NCDHW", VOLUME, [1, 2, 3, 0, 2, 1]),
    ],
)
def test_pad(data_format, shape, pads, mode):
    check(lambda x: F.pad(x, pads, mode, 1.5, data_format), shape)
