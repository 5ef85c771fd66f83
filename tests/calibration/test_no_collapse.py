"""With no option set, calibrate repairs what would collapse, and says so if it cannot."""

import copy

import numpy as np
import paddle
import pytest
from helpers import Net, assert_close, no_warnings, relative_error, tensor
from paddle import nn

import paddle_qat
from paddle_qat._calibration.bias_correction import BiasCorrection


def calibrated(model, batches, target="onnxruntime", bits=8, **options):
    quantized = copy.deepcopy(model.eval())
    paddle_qat.quantize(quantized, batches[0], target=target, weight_bits=bits)
    return paddle_qat.calibrate(quantized, batches, **options)


def perceptron(inputs=6):
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, 8))


def unlike_features():
    sizes = np.float32([900, 1, 30, 0.1, 1, 5])
    model = perceptron()
    model[0].weight.set_value(model[0].weight.numpy() / sizes[:, None])
    return model, [tensor(np.random.randn(128, 6) * sizes) for _ in range(6)]


def log_of_a_filter_bank():
    def forward(self, x):
        return self.net(paddle.log(self.filters(x).square() + 1e-9))

    model = Net(forward, filters=nn.Linear(6, 6, bias_attr=False), net=perceptron())
    model.filters.weight.set_value(np.linalg.qr(np.random.randn(6, 6))[0].astype("float32"))
    loudness = np.logspace(0, -3, 6) * np.ones((128, 1))
    mix = model.filters.weight.numpy().T
    return model, [tensor(np.random.randn(128, 6) * loudness @ mix) for _ in range(6)]


def mostly_silence():
    return perceptron(), [paddle.randn([64, 6]) * (1e-4 if i % 4 else 1) for i in range(21)]


@pytest.mark.parametrize("target", [None, "onnxruntime"])
@pytest.mark.parametrize("case", [unlike_features, log_of_a_filter_bank, mostly_silence])
def test_it_stays_near_float_and_its_checkpoint_opens(case, target, tmp_path):
    model, (*batches, x) = case()
    quantized = calibrated(model, batches, target)
    assert relative_error(quantized(x), model(x)) < 0.05
    fresh = paddle_qat.quantize(copy.deepcopy(model), x, target=target)
    paddle_qat.load_state_dict(fresh, quantized.state_dict())
    assert_close(fresh(x), quantized(x))
    assert paddle_qat.export(fresh, tmp_path / "m.onnx", [x]).error < 0.02


def test_gains_and_float_sites_are_named(tmp_path):
    model, batches = unlike_features()
    quantized = calibrated(model, batches)
    result = paddle_qat.export(quantized, tmp_path / "m.onnx", [paddle.static.InputSpec([None, 6])])
    assert "the input of '0'" in result.equalised_sites and not result.float_layers
    model, batches = log_of_a_filter_bank()
    quantized = calibrated(model, batches)
    assert "left it float" in str(
        paddle_qat.export(quantized, tmp_path / "m.onnx", [paddle.static.InputSpec([None, 6])])
    )
    assert "left float" in str(paddle_qat.summary(quantized))


def test_a_healthy_model_gets_only_gains_that_are_free(tmp_path):
    with no_warnings():
        quantized = calibrated(perceptron(), [paddle.randn([64, 6]) for _ in range(4)])
    result = paddle_qat.export(quantized, tmp_path / "m.onnx", [paddle.static.InputSpec([None, 6])])
    assert result.integer_layers == ["0", "2"]
    assert "the input of '0'" not in result.equalised_sites


def test_what_is_still_far_from_float_is_said():
    model = paddle_qat.quantize(perceptron(), weight_bits=1, activation_bits=1)
    with pytest.warns(UserWarning, match=r"still \d+% of the spread.*finetune"):
        paddle_qat.calibrate(model, [paddle.randn([64, 6])])


def correlated(count=6):
    mix = np.random.randn(3, 32)
    return [
        tensor(np.random.randn(64, 3) @ mix + 0.1 * np.random.randn(64, 32)) for _ in range(count)
    ]


@pytest.mark.parametrize("adapt", [False, True])
def test_low_bits_are_compensated_and_the_float_weights_stay(adapt):
    model, (*batches, x) = perceptron(32), correlated()
    nearest = paddle_qat.quantize(copy.deepcopy(model), x, target="onnxruntime", weight_bits=3)
    nearest(x)
    quantized = calibrated(model, batches, bits=3, adapt_weights=adapt)
    assert relative_error(quantized(x), model(x)) < 0.5 * relative_error(
        nearest.eval()(x), model(x)
    )
    with paddle_qat.disabled(quantized):
        assert_close(quantized(x), model(x), atol=1e-5)


@pytest.mark.parametrize("bits", [3, 8])
def test_a_budget_is_measured_against_the_true_float_model(bits):
    model, batches = perceptron(32), correlated()
    quantized = calibrated(model, batches, bits=bits, adapt_weights=True)
    result = paddle_qat.finetune(
        quantized,
        batches,
        steps=1,
        metric=lambda m: -relative_error(m(batches[0]), model(batches[0])),
    )
    assert result.metric_float == pytest.approx(0, abs=1e-5)


def test_small_training_batches_keep_the_calibrated_ranges_and_a_real_change_moves_them():
    model, batches = perceptron(), [paddle.randn([128, 6]) for _ in range(4)]
    quantized, x = calibrated(model, batches), batches[0]

    def error_after(batch, rows):
        for part in batch.split(len(batch) // rows):
            quantized.train()(part)
        return relative_error(quantized.eval()(batch), model(batch))

    start = relative_error(quantized(x), model(x))
    assert error_after(x, 2) < 1.5 * start
    assert error_after(x * 4, 2) < 3 * start


@pytest.mark.parametrize("target", [None, "onnxruntime"])
@pytest.mark.parametrize("bits", [3, 8])
@pytest.mark.parametrize("is_trained", [False, True])
def test_training_keeps_the_statistics_of_a_trained_model(is_trained, bits, target):
    convs = nn.Conv2D(3, 16, 3), nn.BatchNorm2D(16, momentum=0.5), nn.ReLU(), nn.Conv2D(16, 8, 3)
    model, batches = nn.Sequential(*convs), [paddle.randn([16, 3, 8, 8]) for _ in range(6)]
    for x in batches * is_trained:
        model(x)
    quantized = calibrated(model, batches, target, bits=bits)
    fresh = paddle_qat.quantize(copy.deepcopy(model), batches[0], target=target, weight_bits=bits)
    paddle_qat.load_state_dict(fresh, quantized.state_dict())
    for trained in (quantized, fresh, copy.deepcopy(quantized)):
        trained.train()
        trained(batches[0]).sum().backward()
        assert np.array_equal(trained[1]._mean, model[1]._mean) == is_trained
        assert ("BatchNorm statistics" in str(paddle_qat.summary(trained))) == is_trained
    with paddle_qat.disabled(quantized):
        assert_close(quantized(batches[0]).detach(), model.train()(batches[0]).detach(), atol=1e-4)


def test_biases_are_corrected_for_the_weights_alone_where_more_does_harm(monkeypatch):
    def harm(self, layer, x):
        layer.input_mean_site.store(self._in_float[layer] + 1, self._in_float[layer])

    monkeypatch.setattr(BiasCorrection, "_correct", harm)
    model, x = nn.Sequential(nn.Linear(256, 16)), paddle.randn([64, 256]) + 5
    quantized = calibrated(model, [x])
    assert quantized[0].input_mean_site.is_known()
    assert not quantized[0].input_mean_site.drift.numpy().any()
    assert relative_error(quantized(x), model(x)) < 0.01
