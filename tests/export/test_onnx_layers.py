"""Convolutions, pooling, norms, resampling and whole models against eager Paddle."""

import itertools

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from onnx_parity import (
    BATCH,
    FIXED_IMAGE,
    IMAGE,
    IMAGE_NHWC,
    SEQUENCE,
    VOLUME,
    assert_same,
    cases,
    check,
    run_onnx,
    to_onnx,
)
from paddle import nn
from versions import case_after_paddle_3_0
from vision_families import FAMILIES

WEIGHT = paddle.to_tensor(np.random.default_rng(0).standard_normal((4, 2, 3, 3), "float32"))


@cases(
    {
        "2d": (nn.Conv2D(4, 6, (3, 2), (2, 1), (1, 2), (1, 2), groups=2), IMAGE),
        "depthwise": (nn.Conv2D(4, 8, 3, groups=4, bias_attr=False), IMAGE),
        "asymmetric": (nn.Conv2D(4, 3, 3, padding=[0, 1, 2, 3]), IMAGE),
        "same": (nn.Conv2D(4, 3, (4, 3), 2, "SAME"), IMAGE),
        "same, fixed": (nn.Conv2D(4, 3, (4, 2), 3, "SAME"), FIXED_IMAGE),
        "same, dilated": (nn.Conv2D(4, 3, 3, 1, "SAME", 2), IMAGE),
        "same, pointwise": (nn.Conv2D(4, 3, 1, 2, "SAME"), IMAGE),
        "valid": (nn.Conv2D(4, 3, 3, 2, "VALID"), IMAGE),
        "reflect": (nn.Conv2D(4, 3, 3, padding=1, padding_mode="reflect"), IMAGE),
        "nhwc": (nn.Conv2D(4, 3, 3, 2, [0, 1, 2, 1], data_format="NHWC"), IMAGE_NHWC),
        "1d": (nn.Conv1D(4, 6, 3, 2, [1, 2], 2, groups=2), SEQUENCE),
        "1d same": (nn.Conv1D(4, 6, 4, 2, "SAME"), SEQUENCE),
        "1d nlc": (nn.Conv1D(4, 6, 3, padding=1, data_format="NLC"), [BATCH, (9, 5), 4]),
        "3d": (nn.Conv3D(4, 2, (2, 3, 2), (1, 2, 1), [0, 1, 1, 2, 1, 0], groups=2), VOLUME),
        "transposed": (nn.Conv2DTranspose(4, 6, 3, (2, 3), 1, (1, 2), 2, 2), IMAGE),
        "transposed depthwise": (nn.Conv2DTranspose(4, 4, 4, 2, [0, 1, 2, 1], groups=4), IMAGE),
        "transposed same": (nn.Conv2DTranspose(4, 2, 3, 2, "SAME"), FIXED_IMAGE),
        "transposed nhwc": (nn.Conv2DTranspose(4, 2, 3, 2, 1, data_format="NHWC"), IMAGE_NHWC),
        "transposed 1d": (nn.Conv1DTranspose(4, 2, 3, 2, 1, 1), SEQUENCE),
        "transposed 3d": (nn.Conv3DTranspose(4, 2, 2, (1, 2, 2), (0, 1, 0), (0, 1, 1)), VOLUME),
        "output size": (
            lambda x: F.conv2d_transpose(x, WEIGHT, stride=2, output_size=[16, 21]), FIXED_IMAGE
        ),
        "dynamic output size": (
            lambda x: F.conv2d_transpose(x, WEIGHT, stride=2, output_size=[16, 21]),
            [BATCH, 4, (7, 7), (10, 10)],
        ),
        "unfold": (nn.Unfold([2, 3], [2, 1], [1, 2], [1, 2]), IMAGE),
    }
)  # fmt: skip
def test_convolution(case):
    check(*case)


@pytest.mark.parametrize(
    ("padding", "ceil_mode"),
    [*itertools.product([0, 1, [0, 1, 1, 1], "SAME"], [False, True]), ("VALID", False)],
    ids=str,
)
@pytest.mark.parametrize("kind", ["max", "exclusive", "inclusive"])
def test_pooling(kind, padding, ceil_mode):
    options = {"kernel_size": (3, 4), "stride": 2, "padding": padding, "ceil_mode": ceil_mode}
    if kind == "max":
        layer = nn.MaxPool2D(**options)
    else:
        layer = nn.AvgPool2D(**options, exclusive=kind == "exclusive")
    check(layer, FIXED_IMAGE)
    if (kind, padding) != ("inclusive", "SAME"):
        check(layer, IMAGE)


@cases(
    {
        "1d": (nn.AvgPool1D(3, 2, 1, exclusive=False), SEQUENCE),
        "1d max": (nn.MaxPool1D(2, ceil_mode=True), SEQUENCE),
        "3d": (nn.AvgPool3D(3, 2, 1, ceil_mode=True), VOLUME),
        "3d max": (nn.MaxPool3D((2, 3, 2), 2), VOLUME),
        "nhwc": (nn.MaxPool2D(3, 2, 1, data_format="NHWC"), IMAGE_NHWC),
        "divisor": (nn.AvgPool2D(2, divisor_override=3), IMAGE),
        "lp": (nn.LPPool2D(2, 3, 2), IMAGE),
        "global": (nn.AdaptiveAvgPool2D(1), IMAGE),
        "global max": (nn.AdaptiveMaxPool2D(1), IMAGE),
        "global nhwc": (nn.AdaptiveAvgPool2D(1, data_format="NHWC"), IMAGE_NHWC),
        "adaptive, even": (nn.AdaptiveAvgPool2D((7, 5)), FIXED_IMAGE),
        "adaptive, uneven": (nn.AdaptiveAvgPool2D((3, 12)), FIXED_IMAGE),
        "adaptive, dynamic": (nn.AdaptiveAvgPool2D((3, 4)), IMAGE),
        "adaptive, one axis": (nn.AdaptiveAvgPool2D((None, 1)), IMAGE),
        "adaptive max": (nn.AdaptiveMaxPool2D((4, 8)), IMAGE),
        "adaptive 1d": (nn.AdaptiveAvgPool1D(5), SEQUENCE),
        "adaptive 3d": (nn.AdaptiveMaxPool3D((3, 2, 3)), VOLUME),
    }
)
def test_other_pooling(case):
    check(*case)


@cases(
    {
        "batch": (nn.BatchNorm2D(4, epsilon=0.1), IMAGE),
        "batch, legacy": (nn.BatchNorm(4, act="relu"), IMAGE),
        "batch, 1d": (nn.BatchNorm1D(4), [BATCH, 4]),
        "batch, nhwc": (nn.BatchNorm2D(4, data_format="NHWC"), IMAGE_NHWC),
        "batch, plain": (nn.BatchNorm3D(4, weight_attr=False, bias_attr=False), VOLUME),
        "layer": (nn.LayerNorm([7, 10], 9e-4), FIXED_IMAGE),
        "layer, plain": (nn.LayerNorm(4, weight_attr=False, bias_attr=False), IMAGE_NHWC),
        "group": (nn.GroupNorm(2, 4, 0.1), IMAGE),
        "group, nhwc": (nn.GroupNorm(2, 4, data_format="NHWC"), IMAGE_NHWC),
        "instance": (nn.InstanceNorm2D(4, 0.1), IMAGE),
        "instance, plain": (nn.InstanceNorm1D(4, weight_attr=False, bias_attr=False), SEQUENCE),
        "local response": (nn.LocalResponseNorm(3, 0.1, 0.6, 2.0), [2, 4, 7, 10]),
        "weight": (nn.utils.weight_norm(nn.Conv2D(4, 3, 3)), IMAGE),
    }
)
def test_normalization(case):
    check(*case, tolerance=1e-4)


@pytest.mark.parametrize(
    ("mode", "align_corners", "align_mode"),
    [
        ("nearest", False, 0),
        ("bilinear", False, 0),
        ("bilinear", False, 1),
        ("bilinear", True, 0),
        ("bicubic", False, 1),
        ("bicubic", True, 0),
    ],
)
@cases(
    {
        "size": lambda x: {"size": [13, 4]},
        "whole scale": lambda x: {"scale_factor": [2, 3]},
        "fractional scale": lambda x: {"scale_factor": [1.7, 0.6]},
        "scale that keeps a size": lambda x: {"scale_factor": [1.05, 2]},
        "scale that keeps all sizes": lambda x: {"scale_factor": 1.05},
        "size from a shape": lambda x: {"size": paddle.shape(x)[2:] * 2 - 1},
        "sizes one by one": lambda x: {"size": [paddle.shape(x)[3], 5]},
    }
)
def test_interpolate(case, mode, align_corners, align_mode):
    options = {"mode": mode, "align_corners": align_corners, "align_mode": align_mode}
    check(lambda x: F.interpolate(x, **case(x), **options), IMAGE, tolerance=1e-4)


@pytest.mark.parametrize("size", [6, 14, 33, 46, 82])
def test_nearest_picks_the_same_pixel_at_every_ratio(size):
    check(lambda x: F.interpolate(x, size=[1, size]), [1, 1, 1, tuple(range(1, 50))])


@cases(
    {
        "linear": (nn.Upsample([5], mode="linear", data_format="NCW"), SEQUENCE),
        "area": (nn.Upsample([3, 4], mode="area"), IMAGE),
        "size of one": (nn.Upsample([1, 5], mode="bilinear"), IMAGE),
        "size of one, 3d": case_after_paddle_3_0(
            "samples elsewhere for a size of one",
            (nn.Upsample([1, 5, 1], None, "trilinear", data_format="NCDHW"), VOLUME),
        ),
        "scaled to one": (nn.Upsample(None, [0.15, 0.5], "bilinear"), IMAGE),
        "inexact scale": (nn.Upsample(None, 0.7, "bilinear"), [1, 1, 10, (90, 30)]),
        "linear, scaled": (nn.Upsample(None, 1.5, "linear", False, 1, "NCW"), SEQUENCE),
        "trilinear": (nn.Upsample(None, 1.5, "trilinear", data_format="NCDHW"), VOLUME),
        "nearest 3d": (nn.Upsample([3, 7, 6], data_format="NCDHW"), VOLUME),
        "nhwc": (nn.UpsamplingBilinear2D([5, 12], data_format="NHWC"), IMAGE_NHWC),
        "pixel_shuffle": (nn.PixelShuffle(2), [BATCH, 8, (3, 4), (5, 2)]),
        "pixel_shuffle nhwc": (nn.PixelShuffle(2, "NHWC"), [BATCH, (3, 4), (5, 2), 8]),
        "pixel_unshuffle": (nn.PixelUnshuffle(2), [BATCH, 3, 4, 6]),
        "channel_shuffle": (nn.ChannelShuffle(2), [BATCH, 6, (3, 4), (5, 2)]),
        "affine_grid": (lambda x: F.affine_grid(x, [2, 1, 4, 5], False), [2, 2, 3]),
    }
)
def test_resampling(case):
    check(*case, tolerance=1e-4)


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [False, True])
def test_grid_sample(mode, padding_mode, align_corners):
    def sample(x, grid):
        return F.grid_sample(x, grid / 2, mode, padding_mode, align_corners)

    check(sample, IMAGE, [BATCH, (3, 5), 4, 2], tolerance=1e-4)


@cases(
    {
        "lstm": nn.LSTM(4, 3, 2, "bidirect", dropout=0.2),
        "gru": nn.GRU(4, 3, 2, time_major=True),
        "tanh": nn.SimpleRNN(4, 3),
        "relu": nn.SimpleRNN(4, 3, direction="bidirect", activation="relu"),
    }
)
def test_recurrent(case):
    check(case, [BATCH, (5, 7), 4])


def test_recurrent_with_states_and_lengths():
    lstm = nn.LSTM(4, 3, direction="bidirect")
    lstm.eval()
    lengths = paddle.to_tensor([2, 5])
    check(lambda x, state: lstm(x, (state, -state), lengths), [2, (5, 7), 4], [2, 2, 3])


class Translator(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 8, padding_idx=0)
        self.transformer = nn.Transformer(8, 2, 1, 1, 16, activation="gelu", normalize_before=True)

    def forward(self, source, target):
        ids = (source * 3).cast("int64") % 11
        length = paddle.shape(target)[1]
        causal = paddle.ones([length, length], "bool").tril()
        padding = (ids == 1).cast("float32")[:, None, None] * -1e4
        return self.transformer(self.embedding(ids), target, padding, causal, padding)


def test_transformer_with_masks():
    check(Translator(), [BATCH, (5, 9)], [BATCH, (4, 3), 8], tolerance=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_vision_family(family):
    factory, size = FAMILIES[family]
    paddle.seed(0)
    model = factory()
    model.eval()
    images = paddle.randn([2, *size])
    actual = run_onnx(to_onnx(model, [None, *size]), [images.numpy()])
    # Untrained networks give outputs of any magnitude.
    for ours, theirs in zip(actual, paddle.utils.flatten(model(images))):
        peak = theirs.abs().max()
        assert_same([ours / peak.numpy()], theirs / peak, 1e-4)


@pytest.mark.parametrize("family", ["mobilenet_v3", "shufflenet_v2", "vgg"])
def test_vision_family_with_dynamic_height_and_width(family):
    paddle.seed(0)
    check(FAMILIES[family][0](), [BATCH, 3, (32, 40), (48, 33)], tolerance=1e-3)
