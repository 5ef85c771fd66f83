"""Each op's spelling in a ``.pdmodel``, against Paddle's eager result."""

import paddle
import pytest
from helpers import Net, assert_close, batch_norm, images
from paddle import nn
from paddle.nn import functional as F
from paddle.static import InputSpec

from paddle_qat._export.capture import capture
from paddle_qat._export.paddle.legacy_format import LegacyFormat

UNARY = "abs atan ceil cos erf exp floor round sign sin square tanh"
ACTIVATIONS = (
    "elu gelu hardsigmoid hardswish hardtanh log_softmax mish relu relu6 selu sigmoid silu"
)
BINARY = "add subtract multiply divide maximum minimum remainder"
COMPARISONS = "equal not_equal less_than less_equal greater_than greater_equal"


def index(*values):
    return paddle.to_tensor(list(values))


def boxes(x):
    corners = x.flatten(1)[:, :32].reshape([0, 8, 4]).abs()
    corners = paddle.concat([corners[..., :2], corners[..., :2] + corners[..., 2:]], -1)
    return corners, F.sigmoid(x.flatten(1)[:, 32:48].reshape([0, 2, 8]))


CASES = {
    "unary": lambda m, x: [getattr(paddle, name)(x) for name in UNARY.split()],
    "positive": lambda m, x: [
        f(x.abs() + 1) for f in (paddle.log, paddle.sqrt, paddle.rsqrt, paddle.reciprocal)
    ],
    "activations": lambda m, x: [getattr(F, name)(x * 4) for name in ACTIVATIONS.split()],
    "with attributes": lambda m, x: [
        *(F.leaky_relu(x, 0.3), F.softplus(x), F.swish(x), F.softmax(x, 1), x.clip(-0.3, 0.5)),
        *(
            x**2,
            x * 3 + 1,
            m.prelu(x),
            F.dropout(x, 0.3, training=False, mode="downscale_in_infer"),
        ),
    ],
    "binary": lambda m, x: [getattr(paddle, name)(x, x[:, :1].exp()) for name in BINARY.split()],
    "powers": lambda m, x: [
        x.abs() ** x,
        (x * 9).astype("int64") // index(2),
        paddle.add_n([x, x]),
    ],
    "logic": lambda m, x: [
        *(getattr(paddle, name)(x, x.flip([1])) for name in COMPARISONS.split()),
        *(paddle.logical_and(x > 0, x < 1), paddle.logical_or(x > 1, x < 0)),
        *(paddle.logical_not(x > 0), paddle.where(x > 0, x, x * 2)),
    ],
    "reductions": lambda m, x: [
        *(x.max(1), x.min([2, 3]), x.mean(), x.sum(-1, keepdim=True), x.prod(1), x.cumsum(2)),
        *(x.argmax(1), x.argmin(-1, keepdim=True), *x.topk(2), F.normalize(x)),
        (x > 0).sum(1),
    ],
    "shapes": lambda m, x: [
        *(x.flatten(1, 2), x.unsqueeze(1), x[:, :1].squeeze(1), x.transpose([0, 2, 3, 1])),
        *(x[:, 1], x[:, :, ::2], x[:, :, 3:], x.tile([1, 2, 1, 1]), x.roll([1, -2], [2, 3])),
        *(*x.split([1, 3], 1), *x.chunk(2, 2), *x.unbind(1), *x.unstack(1)),
        *(paddle.concat([x, x], 1), paddle.stack([x, x], 2), F.pad(x, [1, 0, 2, 1], value=3.0)),
        *(F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2), F.channel_shuffle(x, 2)),
    ],
    "open sizes": lambda m, x: [
        *(
            x.reshape([paddle.shape(x)[0], -1, 4]),
            paddle.full([paddle.shape(x)[0], 3], 2.0),
            paddle.ones_like(x),
        ),
        *(
            x[0].expand([paddle.shape(x)[0], -1, -1, -1]),
            paddle.arange(paddle.shape(x)[0]),
            x[paddle.shape(x)[0] - 1 :],
        ),
    ],
    "indices": lambda m, x: [
        *(x.gather(index(2, 0), 1), x.index_select(index(3, 1), 2), x.gather_nd(index([0, 1]))),
        *(x.flatten(0, 2).index_sample(x.flatten(0, 2).argmax(1, True)), m.table(x.argmax(1))),
        *paddle.meshgrid(x[0, 0, 0], x[0, 0, 1]),
    ],
    "norms": lambda m, x: [norm(x) for norm in m.norms],
    "windows": lambda m, x: [
        *(F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 2, ceil_mode=True)),
        *(F.adaptive_avg_pool2d(x, 3), *(layer(x) for layer in m.convolutions)),
        m.volume(x.unsqueeze(1)),
    ],
    "products": lambda m, x: [x @ x, paddle.bmm(x[:, 0], x[:, 1]), m.linear(x), x.matmul(x, True)],
    "resampling": lambda m, x: [
        *(F.interpolate(x, [5, 12], mode=mode) for mode in ("nearest", "bilinear", "bicubic")),
        F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True),
        F.grid_sample(x, x[:, :2].transpose([0, 2, 3, 1]).tanh()),
    ],
    "detection": lambda m, x: [
        *paddle.vision.ops.matrix_nms(*boxes(x), 0.1, 0.1, 8, 8, background_label=-1)[:2],
        *paddle.vision.ops.yolo_box(
            x.tile([1, 2, 1, 1]), (x[:, 0, 0, :2] * 0 + 64).astype("int32"), [4, 6], 3, 0.1, 8
        ),
    ],
}


@pytest.mark.parametrize("case", CASES)
def test_the_file_computes_what_paddle_does(case, tmp_path):
    norms = batch_norm(), nn.LayerNorm([8, 8]), nn.GroupNorm(2, 4), nn.InstanceNorm2D(4)
    convolutions = [
        kind(4, 4, 3, stride=2, padding=1, groups=groups)
        for kind in (nn.Conv2D, nn.Conv2DTranspose)
        for groups in (1, 4)
    ]
    model = Net(
        CASES[case],
        prelu=nn.PReLU(4),
        table=nn.Embedding(4, 3),
        norms=nn.LayerList(norms),
        convolutions=nn.LayerList(convolutions),
        volume=nn.Conv3D(1, 2, 2),
        linear=nn.Linear(8, 3),
    ).eval()
    x, written = images(3), LegacyFormat()
    written.write(capture(model, [InputSpec([None, 4, 8, 8])]), tmp_path / "m", [])
    actual, expected = written.run([x.numpy()]), model(x)
    assert [y.shape for y in actual] == [tuple(y.shape) for y in expected]
    for got, wanted in zip(actual, expected):
        assert got.dtype == wanted.numpy().dtype
        assert_close(got.astype("float64"), wanted.numpy().astype("float64"), atol=1e-4, rtol=1e-4)
