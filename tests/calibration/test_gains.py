"""A gain for each channel: it cures unlike channels, and the file stays on integers."""

import collections
import copy

import numpy as np
import onnx
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F

import paddle_qat
from paddle_qat._kernels import fused_kernel_for
from paddle_qat._runtime.modes import sites_of

WIDTH = 8
SIZES = np.logspace(-2, 0.5, WIDTH).astype("float32")


def unlike(conv):
    """Its output channels differ 300 times in size."""
    conv.weight.set_value(conv.weight.numpy() * SIZES[:, None, None, None])
    return conv


def evening(conv):
    """It heeds each of those channels alike."""
    sizes = np.resize(SIZES, conv._in_channels)[:, None, None]
    conv.weight.set_value(conv.weight.numpy() / (sizes[:, None] if conv._groups > 1 else sizes))
    return conv


class Net(nn.Layer):
    def __init__(self, kind):
        super().__init__()
        self.kind, width = kind, WIDTH * (2 if kind == "concat" else 1)
        self.first = unlike(nn.Conv2D(4, WIDTH, 1))
        if kind in ("sum", "concat", "gate"):
            self.other = unlike(nn.Conv2D(4, WIDTH, 1))
        self.reader = evening(nn.Conv2D(width, width, 3, padding=1, groups=width))
        self.last = nn.Conv2D(width, 4, 1)

    def forward(self, x):
        y, kind = self.first(x), self.kind
        if kind in ("relu", "hardswish", "swish", "leaky_relu"):
            y = getattr(F, kind)(y)
        elif kind == "folded scale":
            y = F.hardswish(y) * -1.5 + 0.01
        elif kind == "sum":
            y = F.relu(y + self.other(x))
        elif kind == "concat":
            y = paddle.concat([y, F.relu(self.other(x))], 1)
        elif kind == "gate":
            y = y * F.hardsigmoid(self.other(F.adaptive_avg_pool2d(x, 1)))
        elif kind == "pools":
            y = F.interpolate(F.avg_pool2d(F.max_pool2d(y, 2), 2), scale_factor=2)
        return self.last(self.reader(y))


KINDS = [
    "relu",
    "hardswish",
    "swish",
    "leaky_relu",
    "folded scale",
    "sum",
    "concat",
    "gate",
    "pools",
]


def error(actual, wanted):
    actual, wanted = np.asarray(actual), np.asarray(wanted)
    return np.sqrt(np.mean((actual - wanted) ** 2)) / wanted.std()


def calibrated(kind, **settings):
    paddle.seed(0)
    model, (x, *batches) = Net(kind), paddle.randn([5, 16, 4, 12, 12])
    model.eval()
    wanted = model(x).numpy()
    paddle_qat.calibrate(paddle_qat.quantize(model, x, **settings), batches)
    return model, x, wanted


def ops_that_run(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = f"{path}.optimized"
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession(str(path), options)
    return collections.Counter(x.op_type for x in onnx.load(f"{path}.optimized").graph.node)


@pytest.mark.parametrize("kind", KINDS)
def test_gains_cure_unlike_channels_with_no_float_op_in_the_file(kind, tmp_path):
    model, x, wanted = calibrated(kind, target="onnxruntime")
    assert error(model(x), wanted) < 0.04
    result = paddle_qat.export(model, tmp_path / "m.onnx", [x])
    ops = ops_that_run(tmp_path / "m.onnx")
    assert result.error < 2e-3  # A tie may round the other way.
    assert ops["Mul"] == ops["Div"] == 0
    assert ops["QuantizeLinear"] <= 2  # One for each layer that reads the input.
    for site in sites_of(model):
        site.drop_repairs("log_gains")
    assert error(model(x), wanted) > 0.1


@pytest.mark.parametrize("kind", ["relu", "hardswish", "sum", "concat", "folded scale"])
@pytest.mark.parametrize("target", ["paddle", "openvino", "tensorrt", None])
def test_gains_ship_in_every_target(kind, target, tmp_path):
    model, x, wanted = calibrated(kind, target=target)
    result = paddle_qat.export(model, tmp_path / ("m" if target == "paddle" else "m.onnx"), [x])
    assert error(model(x), wanted) < 0.06
    assert result.quantization_error < 0.06


def test_without_a_target_low_bits_get_an_offset_for_each_channel(tmp_path):
    paddle.seed(0)
    model = nn.Sequential(nn.Conv2D(4, WIDTH, 1), nn.Conv2D(WIDTH, 4, 1))
    model[0].bias.set_value(np.resize(np.float32([3, -3]), WIDTH))
    x, *batches = paddle.randn([5, 16, 4, 12, 12])
    rule = paddle_qat.Rule("0", activation_bits=4)
    paddle_qat.quantize(model, x, rules=[rule]).eval()
    (site,) = (each for each in sites_of(model) if each.info.role == "output")
    with paddle_qat.disabled(model):
        values = model[0](x).numpy()
    paddle_qat.calibrate(model, batches)
    rounded = model[0](x).numpy()
    assert max(len(np.unique(rounded[:, c])) for c in range(WIDTH)) <= 16
    assert (np.sign(site.offsets.numpy() - site.offsets.numpy().mean()) == [1, -1] * 4).all()
    for name in ("m.onnx", "m"):
        assert paddle_qat.export(model, tmp_path / name, [x]).error < 1e-4
    site.drop_repairs("offsets")
    assert error(rounded, values) < 0.5 * error(model[0](x), values)


@pytest.mark.parametrize("settings", [{"target": "onnxruntime"}, {"activation_bits": 4}], ids=str)
@pytest.mark.parametrize("kind", ["relu", "hardswish", "folded scale"])
def test_the_fused_kernel_trains_with_gains_as_plain_ops_do(kind, settings):
    model, x, _ = calibrated(kind, **settings)
    if fused_kernel_for(x) is None:
        pytest.skip("needs the fused kernel")
    twin = copy.deepcopy(model)
    for site in sites_of(twin):  # A hook takes a site off the short cuts.
        site.register_forward_post_hook(lambda *_: None)
    for each in (model, twin):
        each.train()
        each(x * 1.5).square().mean().backward()
    for (key, own), other in zip(model.state_dict().items(), twin.state_dict().values()):
        np.testing.assert_allclose(own, other, rtol=2e-3, atol=1e-6, err_msg=key)
    for own, other in zip(model.parameters(), twin.parameters()):
        if other.grad is not None:
            assert (own.grad - other.grad).abs().max() <= 0.02 * other.grad.abs().max()


def test_a_site_that_no_gradient_reaches_keeps_its_values():
    """Here a gate is saturated on all of the data."""
    paddle.seed(0)
    model, (x, *batches) = Net("gate").eval(), paddle.randn([5, 16, 4, 12, 12])
    model.other = nn.Sequential(nn.Conv2D(4, 4, 1), nn.ReLU(), nn.Conv2D(4, WIDTH, 1))
    model.other[2].bias.set_value(np.full(WIDTH, 50, "float32"))
    hidden = model.other[:2](F.adaptive_avg_pool2d(x, 1))
    paddle_qat.calibrate(paddle_qat.quantize(model, x, activation_bits=6), batches)
    found = []
    model.other[2].register_forward_pre_hook(lambda _, args: found.append(args[0]))
    model(x)
    assert error(found[0], hidden) < 0.3


def test_an_average_on_a_far_finer_grid_than_its_terms_runs(tmp_path):
    model = nn.Sequential(nn.Conv2D(4, 8, 1), nn.AdaptiveAvgPool2D(1), nn.Conv2D(8, 8, 1))
    x = paddle.randn([16, 4, 8, 4])
    x, rules = (
        paddle.concat([x, 1e-6 * paddle.randn(x.shape) - x], 3),
        [paddle_qat.Rule("*", activation_bits=8)],
    )
    paddle_qat.quantize(model, x, target="onnxruntime", rules=rules)
    paddle_qat.calibrate(model, [x], method="percentile")
    paddle_qat.export(model, tmp_path / "m.onnx", [x])
    assert ops_that_run(tmp_path / "m.onnx")["QLinearGlobalAveragePool"] == 0
