"""Anchors, routed experts, video and unpooling in both formats, against Paddle's eager result."""

import numpy as np
import onnx_ir
import paddle
import pytest
from helpers import Net, assert_close
from onnx_parity import cases, run_onnx
from paddle import nn
from paddle.nn import functional as F
from paddle.static import InputSpec
from paddle.vision import ops

from paddle_qat._export.capture import capture
from paddle_qat._export.onnx import convert
from paddle_qat._export.paddle.legacy_format import LegacyFormat


def index(*values):
    return paddle.to_tensor(list(values))


def priors(m, x):
    sizes = {"min_sizes": [2.0, 3.0], "max_sizes": [4.0, 5.0], "aspect_ratios": [2.0, 1.0, 3.0]}
    cells = x[:, :, ::2, ::2]
    return [
        *ops.prior_box(cells, x, min_sizes=[4.0]),
        *ops.prior_box(cells, x, flip=True, clip=True, **sizes),
        *ops.prior_box(
            cells, x, steps=[3, 2], offset=0.2, min_max_aspect_ratios_order=True, **sizes
        ),
    ]


def coded_boxes(m, x):
    values = x.flatten()[:120].reshape([5, 6, 4]) / 4
    boxes = paddle.concat([values[..., :2], values[..., :2] + values[..., 2:].abs() + 1], -1)
    decode, spreads = "decode_center_size", [0.1, 0.1, 0.2, 0.3]
    return [
        ops.box_coder(boxes[0], spreads, values, decode),
        ops.box_coder(boxes[0], values[1].abs(), values, decode, box_normalized=False),
        ops.box_coder(boxes[:, 0], spreads, values, decode, axis=1),
        ops.box_coder(boxes[0], spreads, boxes[:, 1]),
        ops.box_coder(boxes[0], values[1].abs() + 1, boxes[:, 1], box_normalized=False),
    ]


def assigned(m, x):
    y, z = x * 2, x * 3
    y[index(1, 0)] = x[:2]
    z[index(0, 1), index(3, 1)] += 1.5
    return [y, z]


def unpooled(m, x):
    volume = x.unsqueeze(1)
    return [
        F.max_unpool2d(*F.max_pool2d(x, 2, return_mask=True), 2),
        F.max_unpool2d(*F.max_pool2d(x, 3, 2, 1, return_mask=True), 3, 2, 1, output_size=[8, 6]),
        F.max_unpool3d(*F.max_pool3d(volume, 2, return_mask=True), 2),
        F.max_unpool1d(*F.max_pool1d(x[:, 0], 2, return_mask=True), 2),
    ]


CASES = {
    "prior_box": priors,
    "box_coder": coded_boxes,
    "index_add": lambda m, x: [
        paddle.index_add(x, index(1, 1), 0, x[:2]),
        paddle.index_add(x, index(4, 0, 4), -1, x[:, :, :, :3]),
    ],
    "index_put": lambda m, x: [
        paddle.index_put(x, (index(0, 1), index(-1, 2)), x[0, 0]),
        paddle.index_put(x, (index([0], [0]), index(1, 2)), x[:2, :2], accumulate=True),
        paddle.index_put(x, (x[:, :, 0, 0] > 0,), x[0, 0]),
    ],
    "routing": lambda m, x: [
        paddle.scatter(x, paddle.nonzero(x[:, 0, 0, 0] > -9).flatten(), x * 2)
    ],
    "temporal_shift": lambda m, x: [
        F.temporal_shift(x, 2),
        F.temporal_shift(x, 2, 0.4, data_format="NHWC"),
    ],
    "unpooling": unpooled,
    "volumes": lambda m, x: [
        *(pool(x.unsqueeze(1), 2) for pool in (F.max_pool3d, F.avg_pool3d)),
        F.adaptive_avg_pool3d(x.unsqueeze(1), 1),
        F.interpolate(x.unsqueeze(1), scale_factor=2, mode="trilinear", data_format="NCDHW"),
        m.up(x.unsqueeze(1)),
    ],
    "recurrent": lambda m, x: [layer(x[:, 0]) for layer in m.recurrent],
}


def in_onnx(captured, x, folder):
    return run_onnx(onnx_ir.to_proto(convert(captured)), [x])


def in_a_pdmodel(captured, x, folder):
    written = LegacyFormat()
    written.write(captured, folder / "m", [])
    return written.run([x])


def assert_computes(case, run, shape, folder):
    recurrent = nn.LSTM(6, 3, 2, "bidirect"), nn.GRU(6, 3), nn.SimpleRNN(6, 3)
    model = Net(case, up=nn.Conv3DTranspose(1, 2, 2, 2), recurrent=nn.LayerList(recurrent)).eval()
    x = paddle.randn([4, 4, 8, 6])
    actual = run(capture(model, [InputSpec(shape)]), x.numpy(), folder)
    expected = paddle.utils.flatten(model(x))
    assert [y.shape for y in actual] == [tuple(y.shape) for y in expected]
    for got, wanted in zip(actual, expected):
        assert np.ptp(wanted.numpy()) > 0
        assert_close(got, wanted, atol=1e-4, rtol=1e-4)


@cases(CASES)
@pytest.mark.parametrize("run", [in_onnx, in_a_pdmodel])
def test_the_file_computes_what_paddle_does(case, run, tmp_path):
    assert_computes(case, run, [None, 4, 8, 6], tmp_path)


def test_an_assignment_by_index_goes_into_onnx(tmp_path):
    assert_computes(assigned, in_onnx, [None, 4, 8, 6], tmp_path)


@pytest.mark.parametrize(
    ("name", "run"),
    [
        ("prior_box", in_onnx),
        ("prior_box", in_a_pdmodel),
        ("unpooling", in_onnx),
        ("temporal_shift", in_onnx),
    ],
)
def test_with_open_sizes(name, run, tmp_path):
    assert_computes(
        CASES[name], run, [None, 4, None, 6 if name == "temporal_shift" else None], tmp_path
    )
