"""BatchNorm folding, the delays, and the TensorFlow recipe."""

import copy

import numpy as np
import paddle
import pytest
from helpers import (
    Net,
    Spy,
    assert_close,
    assert_same,
    batch_norm,
    calibrate_plainly,
    conv,
    images,
    mlp,
    relative_error,
    report,
    skipped,
    state_of,
    tensor,
)
from paddle import nn

import paddle_qat
from paddle_qat import ImperativeQuantAware, Rule
from paddle_qat._kernels import plain


class Quarters(nn.Layer):
    def forward(self, x):
        return x + ((x * 4).round() / 4 - x).detach()


def folds(model):
    return {fold["layer"]: fold["batch_norm"] for fold in report(model, "folds")}


@pytest.mark.parametrize("recipe", ["default", "tensorflow"])
def test_known_answer(recipe):
    model = nn.Sequential(nn.Linear(1, 1, bias_attr=False), nn.BatchNorm1D(1, 1.0, 0.0))
    for key, value in {
        "0.weight": 0.6,
        "1.weight": 2,
        "1.bias": 0.5,
        "1._mean": 1,
        "1._variance": 4,
    }.items():
        model.state_dict()[key].set_value(np.full(model.state_dict()[key].shape, value, "float32"))
    x = tensor([[1], [3]])
    paddle_qat.quantize(
        model,
        x,
        recipe=recipe,
        weight_quantize_layer=Quarters,
        activation_bits=None,
        freeze_bn_delay=2,
    )
    assert_close(model(x).numpy().ravel(), [-1.83333, 1.5])
    assert_close(model(x).numpy().ravel(), [0, 1])
    assert_close(model.eval()(x).numpy().ravel(), [0, 1])


BIAS = {"bias_attr": nn.initializer.Normal()}
PAIRS = {
    "conv": lambda: (conv(**BIAS), batch_norm(momentum=0.6, epsilon=0.1)),
    "NHWC": lambda: (conv(8, data_format="NHWC"), batch_norm(data_format="NHWC")),
    "depthwise": lambda: (conv(groups=4, bias_attr=False), batch_norm()),
    "transposed": lambda: (nn.Conv2DTranspose(4, 4, 3, 2, **BIAS), batch_norm()),
    "grouped transposed": lambda: (nn.Conv2DTranspose(4, 6, 3, groups=2), batch_norm(6)),
    "linear": lambda: (nn.Flatten(), nn.Linear(256, 4, **BIAS), batch_norm(kind=nn.BatchNorm1D)),
    "old BatchNorm": lambda: (conv(), batch_norm(kind=nn.BatchNorm, act="sigmoid")),
    "no affine": lambda: (conv(), batch_norm(weight_attr=False, bias_attr=False)),
}


def pair(name):
    model = nn.Sequential(*PAIRS[name]())
    if model[-1].weight is not None:
        gamma = model[-1].weight.numpy()
        gamma[:2] = 0, -gamma[1]
        model[-1].weight.set_value(gamma)
    return model


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("recipe", ["default", "paddle"])
@pytest.mark.parametrize("frozen", [False, True])
def test_at_16_bits_a_folded_model_is_the_float_one(name, recipe, frozen):
    float_model, x = pair(name), images(8)
    model = paddle_qat.quantize(
        copy.deepcopy(float_model),
        x,
        recipe=recipe,
        weight_bits=16,
        activation_bits=None,
        freeze_bn_delay=0 if frozen else None,
    )
    assert len(folds(model)) == 1
    float_model[-1]._use_global_stats = frozen or float_model[-1]._use_global_stats
    gradient = paddle.randn(copy.deepcopy(float_model)(x).shape)
    outputs = [each(x) for each in (model, float_model)]
    for y in outputs:
        y.backward(gradient)
    assert relative_error(outputs[0].numpy(), outputs[1].numpy()) < 2e-4
    for key, expected in float_model.state_dict().items():
        actual = model.state_dict()[key]
        assert_close(actual.numpy(), expected.numpy(), atol=1e-4)
        if not expected.stop_gradient:
            assert_close(actual.grad, expected.grad, atol=5e-3, rtol=1e-3)
    assert relative_error(model.eval()(x).numpy(), float_model.eval()(x).numpy()) < 2e-4


@pytest.mark.parametrize("recipe", ["default", "paddle"])
def test_evaluation_is_integer_arithmetic_on_the_folded_layer(kernel, recipe):
    model, x = pair("linear"), images(16)
    _, layer, norm = model
    calibrate_plainly(paddle_qat.quantize(model, x, recipe=recipe, activation_bits=2), [x])
    factor = norm.weight.numpy() / np.sqrt(norm._variance.numpy() + 1e-5)
    weight = layer.weight.numpy() * factor
    bias = (layer.bias.numpy() - norm._mean.numpy()) * factor + norm.bias.numpy()
    weight_step = np.abs(weight).max(axis=0 if recipe == "default" else None) / 127
    step = layer.input_site.quantizer.qparams(plain).scale.item()
    model.eval()
    inputs = np.round(layer.input_site(x.flatten(1)).numpy() / step)
    with np.errstate(all="ignore"):
        sums = inputs @ np.round(weight / weight_step) + np.round(bias / (step * weight_step))
    y = model(x).numpy()
    assert_close(y[:, 1:], (sums * step * weight_step)[:, 1:], atol=5e-6)
    # Per channel, a gamma of zero leaves no scale to round the bias to.
    assert_close(y[:, 0], bias[0] if recipe == "default" else (sums * step * weight_step)[:, 0])


def both_uses(m, x):
    y = m.a(x)
    return m.bn(y) + y


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (both_uses, "used elsewhere"),
        (lambda m, x: m.bn(nn.functional.relu(m.a(x))), "does not directly follow"),
        (lambda m, x: m.bn(m.a(x)) + m.a(x * 2), "without each other"),
        (lambda m, x: m.bn(m.a(x)) + m.bn(m.b(x)), "without each other"),
        (lambda m, x: m.bn(m.fc(x)), "another axis"),
    ],
)
def test_a_norm_that_cannot_be_folded_says_why(function, reason):
    model = Net(function, a=conv(), b=conv(), fc=nn.Linear(8, 8), bn=batch_norm())
    paddle_qat.quantize(model, images())
    assert folds(model) == {}
    assert reason in skipped(model)["bn"]


def test_a_rule_keeps_a_norm_unfolded():
    assert folds(paddle_qat.quantize(pair("conv"), images(), rules=[Rule("1", skip=True)])) == {}


@pytest.mark.parametrize("other_branch", [lambda m, x: m.a(x), lambda m, x: m.bn(x), both_uses])
@pytest.mark.parametrize("training", [True, False])
def test_a_fold_is_right_on_a_branch_that_was_not_traced(other_branch, training):
    model, x = Net(lambda m, x: m.bn(m.a(x)), a=conv(**BIAS), bn=batch_norm()), images()
    float_model = copy.deepcopy(model)
    paddle_qat.quantize(model, x, recipe="paddle", weight_bits=16, activation_bits=None)
    model.function = float_model.function = other_branch
    y, expected = (each.train(training)(x).numpy() for each in (model, float_model))
    assert relative_error(y, expected) < 1e-3


def test_fuse_conv_bn_follows_the_dataflow_without_example_inputs():
    model = Net(lambda m, x: m.b(m.bn(m.a(x))), a=conv(), b=conv(), bn=batch_norm())
    factor = model.bn.weight.numpy() / np.sqrt(model.bn._variance.numpy() + 1e-5)
    ImperativeQuantAware(fuse_conv_bn=True, weight_quantize_layer=Spy).quantize(model)
    with pytest.warns(UserWarning, match="nothing is folded"):
        model.b(images())
    model(images()).sum().backward()
    assert folds(model) == {"a": "bn"}
    (seen,) = model.a.weight_site.quantizer.seen
    assert_close(seen, model.a.weight.numpy() * factor[:, None, None, None])


@pytest.mark.parametrize("bits", [8, 3])
@pytest.mark.parametrize("call", [lambda m, x: m(x), lambda m, x: m.forward(x)])
def test_quant_delay(kernel, bits, call):
    model, x = mlp(), paddle.randn([8, 6])
    expected = model(x).numpy()
    paddle_qat.quantize(model, quant_delay=3, weight_bits=bits, activation_bits=bits)
    assert_same(call(model, x).numpy(), expected)
    # Evaluation ignores the delay, does not count, and has the ranges of the delayed steps.
    assert 1e-4 < relative_error(call(model.eval(), x).numpy(), expected) < 0.6
    assert_same(call(model.train(), x).numpy(), expected)
    assert 1e-4 < relative_error(call(model, x).numpy(), expected) < 0.6
    assert [value.item() for key, value in state_of(model).items() if "steps" in key] == [3]


def test_freeze_bn_delay_without_folding():
    model = paddle_qat.quantize(nn.Sequential(batch_norm(), conv()), freeze_bn_delay=3)
    means = []
    for _ in range(4):
        model(images())
        means.append(model[0]._mean.numpy()[0])
    assert means[0] != means[1] == means[2] == means[3]


def nudged(x, low, high, first):
    """TensorFlow's fake_quant_with_min_max_vars at 8 bits."""
    step = (high - low) / (255 - first)
    zero_point = np.floor(np.clip(first - low / step, first, 255) + 0.5)
    low, high = (first - zero_point) * step, (255 - zero_point) * step
    return low + step * np.floor((np.clip(x, low, high) - low) / step + 0.5)


def test_the_tensorflow_recipe_evaluates_with_stored_ranges(kernel):
    layer = paddle_qat.quantize(nn.Linear(6, 3), recipe="tensorflow")
    weight = layer.weight.numpy()
    batches = np.random.randn(3, 4, 6).astype("float32")
    for batch in batches[:2]:
        layer(tensor(batch))
    layer.weight.set_value(weight * 2)
    low, high = ((0.999 * f(batches[0]) + f(batches[1])) / 1.999 for f in (np.min, np.max))
    expected = nudged(batches[2], low, high, 0) @ nudged(weight * 2, weight.min(), weight.max(), 1)
    assert_close(layer.eval()(tensor(batches[2])).numpy(), expected, atol=1e-5)
