"""Calibration that knows what the model does with each tensor."""

import copy

import numpy as np
import paddle
import pytest
from helpers import (
    Net,
    assert_close,
    assert_same,
    batch_norm,
    calibrate_plainly,
    conv,
    images,
    relative_error,
    report,
)
from paddle import nn

import paddle_qat


def error_after(model, x, bits=8, **options):
    exact, model = model.eval()(x), copy.deepcopy(model)
    paddle_qat.quantize(model, x[:1], target="onnxruntime", activation_bits=bits)
    return relative_error(paddle_qat.calibrate(model, [x], **options)(x), exact), model


def test_a_loud_input_that_nothing_heeds_does_not_set_the_range():
    model, x = nn.Linear(16, 4), paddle.randn([512, 16])
    x[:, 0] *= 3
    model.weight.set_value(model.weight * (paddle.arange(16) > 0).astype("float32")[:, None])
    by_output, quantized = error_after(model, x, 5)
    assert by_output < 0.8 * error_after(model, x, 5, method="mse")[0]
    assert all(parameter.grad is None for parameter in quantized.parameters())


def test_a_model_without_a_backward_pass_is_calibrated_with_a_warning():
    def function(m, x):
        y = m.conv(x).exp()
        return y.scale_(2.0)  # The exp needs its result for backward.

    model = paddle_qat.quantize(Net(function, conv=conv()), images())
    with pytest.warns(UserWarning, match="no backward pass"):
        paddle_qat.calibrate(model, [images(), images()], method="output")
    assert not any(row["unseen"] for row in report(model, "sites"))


@pytest.mark.parametrize(
    "build",
    [
        lambda: conv(groups=2),
        lambda: nn.Sequential(conv(bias_attr=False), batch_norm()),
        lambda: nn.Linear(8, 5),
    ],
)
def test_rounded_weights_do_not_move_the_mean_output(build, tmp_path):
    def shift():
        axes = (0, 1, 2) if isinstance(model, nn.Linear) else (0, 2, 3)
        with paddle_qat.disabled(model):
            exact = model(x)
        return (model(x) - exact).mean(axes).abs().max().item()

    model, x = build().eval(), images(32) + 5
    before = [parameter.numpy() for parameter in model.parameters()]
    uncorrected = paddle_qat.quantize(copy.deepcopy(model), x, weight_bits=4)
    paddle_qat.calibrate(paddle_qat.quantize(model, x, target="onnxruntime", weight_bits=4), [x])
    assert all(any(np.array_equal(p.numpy(), old) for p in model.parameters()) for old in before)
    assert paddle_qat.export(model, tmp_path / "m.onnx", [x]).relative_difference < 0.02
    corrected, model = shift(), calibrate_plainly(uncorrected, [x])
    assert corrected < 0.1 * shift()


def uneven(*between, groups=4):
    """Channels of very different sizes, which the last layer brings back to one."""
    first, last, sizes = conv(), conv(groups=groups), paddle.to_tensor([30.0, 1.0, 3.0, 0.5])
    model = nn.Sequential(first, *between, last)
    scaled = next((layer for layer in between if isinstance(layer, nn.BatchNorm2D)), first)
    scaled.weight.set_value(scaled.weight * sizes.reshape([-1] + [1] * (scaled.weight.ndim - 1)))
    last.weight.set_value(last.weight / sizes.reshape([-1, 1, 1, 1] if groups == 4 else [-1, 1, 1]))
    return model


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("between", [tuple, lambda: (batch_norm(), nn.ReLU())])
def test_channels_are_evened_out_between_layers(between, groups):
    model, x = uneven(*between(), groups=groups), images(32)
    error, adapted = error_after(model, x, adapt_weights=True)
    plain = calibrate_plainly(
        paddle_qat.quantize(copy.deepcopy(model), x, target="onnxruntime"), [x]
    )
    assert error < 0.4 * relative_error(plain.eval()(x), model.eval()(x))
    with paddle_qat.disabled(adapted):
        assert relative_error(adapted(x), model(x)) < 0.02


def test_no_scale_moves_through_relu6_or_without_adapt_weights():
    model, x = uneven(nn.ReLU6()), images(32)
    sizes = [
        np.abs(m[0].weight.numpy()).max((1, 2, 3))
        for m in (model, error_after(model, x, adapt_weights=True)[1])
    ]
    assert_close(*sizes, rtol=0.02)
    model = uneven()
    assert_same(error_after(model, x)[1][0].weight, model[0].weight)


def test_a_reader_that_the_trace_cannot_see_keeps_the_channels_as_they_are():
    def function(m, x):
        y = m.pair[0](x)
        return m.pair[1](y) + y.detach()[:, 1:2]

    model, x = Net(function, pair=uneven()), images(32)
    adapted = error_after(model, x, adapt_weights=True)[1]
    with paddle_qat.disabled(adapted):
        assert relative_error(adapted(x), model(x)) < 0.02
