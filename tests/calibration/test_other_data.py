"""What ``calibrate`` finds on a few examples holds on others."""

import copy

import numpy as np
import paddle
import pytest
from helpers import relative_error, state_of
from paddle import nn
from paddle.static import InputSpec
from runtimes import run_outputs

import paddle_qat
from paddle_qat._calibration import float_sites, pipeline
from paddle_qat._runtime.modes import sites_of


def passing(width):
    conv = nn.Conv2D(width, width, 1)
    conv.weight.set_value(np.eye(width, dtype="f4")[:, :, None, None])
    return conv


def calibrated(model, batches):
    model = paddle_qat.quantize(copy.deepcopy(model), batches[0], target="onnxruntime")
    return paddle_qat.calibrate(model, batches).eval()


def test_a_channel_whose_class_was_not_in_the_data_is_not_clipped():
    width = 96

    def example(kind):
        """Each channel answers to one class."""
        loudness = np.where(np.arange(width) == kind, 10, 1)[:, None, None]
        return paddle.rand([1, width, 1, 1]) * paddle.to_tensor(loudness, "float32")

    model = nn.Sequential(passing(width), nn.ReLU(), nn.Conv2D(width, 32, 1), nn.ReLU())
    quantized = calibrated(model, [example(kind) for kind in range(32)])
    others = paddle.concat([example(kind) for kind in range(32, width)])
    assert relative_error(quantized(others), model(others)) < 0.05


@pytest.mark.parametrize("top", [0.0, 0.4, 0.8, 1.2])
def test_a_closed_gate_stays_closed(top):
    """A range that ends a little above -3 opens it."""
    model = nn.Sequential(passing(16), nn.Hardsigmoid(), passing(16))
    batches = [paddle.uniform([8, 16, 2, 2], min=-3.3, max=-2.8) for _ in range(8)]
    for x in batches:
        x[:, 0] = paddle.uniform([8, 2, 2], min=-2.0, max=top)
    y, wanted = calibrated(model, batches)(x), model(x)
    assert relative_error(y[:, 1:], wanted[:, 1:]) < 0.15


def test_what_rounding_does_to_a_flat_background_is_taken_back():
    def pages():
        x = paddle.rand([8, 8, 16, 16])
        return paddle.where(paddle.rand([8, 1, 16, 16]) < 0.05, x * 15, paddle.full_like(x, 0.4))

    model, x = nn.Sequential(nn.Conv2D(8, 8, 1, bias_attr=False)), pages()
    quantized = paddle_qat.quantize(
        copy.deepcopy(model), x, activation_bits=4, target="onnxruntime"
    )
    paddle_qat.calibrate(quantized, [pages() for _ in range(10)], method="minmax").eval()
    shift, mean = (y.mean([0, 2, 3]).abs().max() for y in (quantized(x) - model(x), model(x)))
    assert shift < mean / 10


class TestEightBitWeights:
    @pytest.fixture
    def touchy(self):
        """Its inputs are nearly alike, and its large weights all but cancel."""
        model = nn.Sequential(nn.Conv2D(32, 16, 1), nn.ReLU(), nn.Conv2D(16, 8, 1))
        weight = paddle.randn([16, 32, 1, 1])
        model[0].weight.set_value((weight - weight.mean(1, keepdim=True)) + weight / 18)
        batches = [paddle.randn([8, 1, 6, 6]).tile([1, 32, 1, 1]) for _ in range(11)]
        return model, batches[1:], batches[0]

    def test_they_are_fitted_where_the_model_is_far_from_float(self, touchy, tmp_path, monkeypatch):
        model, batches, x = touchy
        quantized = calibrated(model, batches)
        error = relative_error(quantized(x), model(x))
        assert all(site.is_on for site in sites_of(quantized))
        monkeypatch.setattr(pipeline, "refit", lambda *_: None)
        monkeypatch.setattr(float_sites, "_AILING", np.inf)
        assert error < relative_error(calibrated(model, batches)(x), model(x)) / 2
        now = state_of(quantized)
        assert all(np.array_equal(now[key], old) for key, old in state_of(model).items())
        paddle_qat.export(quantized, tmp_path / "m.onnx", [InputSpec(x.shape, name="x")])
        shipped = run_outputs("onnxruntime", tmp_path / "m.onnx", [x])[0]
        assert relative_error(shipped, model(x)) < 1.5 * error

    def test_a_fit_that_does_harm_is_dropped(self, touchy, monkeypatch):
        def spoil(model, layers, pieces):
            layers[0].weight_site.repair("compensation", 1.0)

        monkeypatch.setattr(pipeline, "refit", spoil)
        assert not any(x.repairs.is_compensated for x in sites_of(calibrated(*touchy[:2])))

    def test_a_model_that_is_near_float_is_spared_the_time(self, monkeypatch):
        monkeypatch.setattr(pipeline, "refit", lambda *_: pytest.fail("It was fitted."))
        calibrated(nn.Sequential(nn.Conv2D(8, 8, 3), nn.ReLU()), [paddle.randn([32, 8, 6, 6])])
