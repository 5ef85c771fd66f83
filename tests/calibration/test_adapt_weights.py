import copy

import numpy as np
import paddle
import pytest
from helpers import (
    assert_close,
    assert_state,
    batch_norm,
    calibrate_plainly,
    conv,
    mlp,
    no_warnings,
    relative_error,
    state_of,
    train,
)
from paddle import nn

import paddle_qat
from paddle_qat._calibration import adapting, moments, refitting
from paddle_qat._calibration.rounding import GPTQSolver, Levels
from paddle_qat.quantizers import DSQ, IntGrid, Learned, MinMax, Quantizer


def correlated(*shape):
    """Inputs with few degrees of freedom and a mean, as real activations have."""
    rng = np.random.default_rng(0)
    size = int(np.prod(shape[1:]))
    smooth = (
        rng.standard_normal((shape[0], 1))
        + np.cumsum(rng.standard_normal((shape[0], size)), 1) / size**0.5
    )
    return paddle.to_tensor((smooth + 1).reshape(shape).astype("float32"))


def textbook_gptq(weight, scale, second):
    """Optimal Brain Quantization, column by column, with an explicit inverse."""
    weight = weight.astype("float64")
    inverse = np.linalg.inv(second + 0.01 * np.diag(second).mean() * np.eye(len(second)))
    for k in np.argsort(-np.diag(second)):
        rounded = np.clip(np.round(weight[:, k] / scale), -3, 3) * scale
        weight -= np.outer((weight[:, k] - rounded) / inverse[k, k], inverse[k])
        inverse -= np.outer(inverse[:, k], inverse[k]) / inverse[k, k]
    return weight


def test_rounding_matches_the_textbook_algorithm():
    x, weight = (
        correlated(400, 150).numpy().astype("float64"),
        np.random.randn(3, 150).astype("float32"),
    )
    second = x.T @ x / len(x)
    levels = Levels(*(np.full((1, 3, 150), value, "float32") for value in (0.9, -3, 3)))
    rounded, sums = GPTQSolver(second[None])(weight[None], levels)
    error, damped = weight - rounded[0], second + 0.01 * np.diag(second).mean() * np.eye(150)
    pairs = (error, error), (error, rounded[0]), (rounded[0], rounded[0])
    for found, (left, right) in zip(sums[:, 0], pairs):
        assert_close(found, np.einsum("oi,ij,oj->o", left, damped, right), rtol=1e-3)
    assert_close(rounded[0], textbook_gptq(weight, 0.9, second), atol=1e-4)


def test_a_depthwise_filter_gets_the_scale_that_suits_its_integers():
    x = paddle.randn([64, 16, 1, 1]) + 0.1 * paddle.randn([64, 16, 6, 6])
    model = nn.Sequential(nn.Conv2D(16, 16, 3, groups=16, bias_attr=False))
    wanted = model(x)
    paddle_qat.quantize(model, weight_bits=3, activation_bits=None)
    # All taps see much the same, so a scale alone can make their sum right.
    assert relative_error(paddle_qat.calibrate(model, x.split(4)).eval()(x), wanted) < 0.04


LAYERS = {
    "linear": (lambda: nn.Linear(48, 8), (256, 3, 48)),
    "no bias": (lambda: nn.Linear(48, 8, bias_attr=False), (256, 48)),
    "conv": (lambda: nn.Conv2D(4, 6, 3, 2, 2, 2, padding_mode="reflect"), (64, 4, 9, 9)),
    "grouped": (lambda: nn.Conv2D(8, 6, (3, 2), groups=2), (64, 8, 6, 6)),
    "depthwise": (lambda: nn.Conv2D(4, 4, 5, groups=4), (64, 4, 8, 8)),
    "NHWC": (lambda: nn.Conv2D(4, 6, 3, data_format="NHWC"), (64, 6, 6, 4)),
    "transposed": (lambda: nn.Conv2DTranspose(8, 6, 3, 2, 1, groups=2), (64, 8, 5, 5)),
    "1-D": (lambda: nn.Conv1D(6, 4, 5, padding="SAME"), (64, 6, 12)),
    "3-D": (lambda: nn.Conv3D(3, 4, 2), (64, 3, 4, 4, 4)),
    "folded": (lambda: nn.Sequential(conv(bias_attr=False), batch_norm()), (64, 4, 6, 6)),
}


def errors_without_and_with(build, shape, **settings):
    model, x = build().eval(), correlated(*shape)
    seen, unseen = x[::2], x[1::2]
    expected = model(unseen).numpy()
    paddle_qat.quantize(model, seen, **({"weight_bits": 3, "activation_bits": None} | settings))
    errors = []
    for calibrate, adapts in ((calibrate_plainly, False), (paddle_qat.calibrate, True)):
        with no_warnings():
            calibrate(model, [seen[:9], seen[9:]], adapt_weights=adapts)
        errors.append(relative_error(model(unseen).numpy(), expected))
    return errors


@pytest.mark.parametrize("name", LAYERS)
def test_it_lowers_the_error_on_unseen_data(name):
    plain, adapted = errors_without_and_with(*LAYERS[name])
    assert adapted < 0.75 * plain


@pytest.mark.parametrize(
    "settings",
    [
        {"weight_bits": 8},
        {"weight_bits": 1},
        {"recipe": "paddle"},
        {"recipe": "tensorflow"},
        {"weight_quantize_layer": Quantizer(IntGrid(3), Learned(), group_size=12)},
        {"weight_quantize_layer": Quantizer(IntGrid(3, False), MinMax(), group_size=12)},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["linear", "folded"])
def test_each_kind_of_range_keeps_the_adapted_rounding(name, settings):
    plain, adapted = errors_without_and_with(*LAYERS[name], **settings)
    assert adapted < 0.85 * plain


def test_the_bias_takes_up_the_mean_error():
    layer, x = nn.Linear(48, 8), correlated(32, 48)
    expected = layer(x).mean(0).numpy()
    paddle_qat.quantize(layer, weight_bits=2, activation_bits=None)
    # Whichever batch is held out, the others have its mean.
    paddle_qat.calibrate(layer, [x] * 10, adapt_weights=True)
    assert_close(layer(x).mean(0).numpy(), expected, atol=1e-5)


@pytest.mark.parametrize("fill", [0, 3, np.nan])
def test_dead_inputs_and_singular_moments(fill):
    layer = paddle_qat.quantize(nn.Linear(6, 3), weight_bits=4, activation_bits=None)
    original = layer.weight.numpy()
    paddle_qat.calibrate(layer, [paddle.full([2, 6], fill, "float32")], adapt_weights=True)
    assert relative_error(layer.weight.numpy(), original) < 0.2
    assert np.isfinite(layer.bias.numpy()).all()


def test_a_small_memory_budget_takes_more_passes_to_the_same_weights(monkeypatch):
    model, x = paddle_qat.quantize(mlp(), weight_bits=3, activation_bits=None), correlated(32, 6)
    twin, passes = copy.deepcopy(calibrate_plainly(model, [x])), []
    adapting.adapt(twin, [twin[0], twin[2]], lambda: [((x,), {})])
    monkeypatch.setattr(adapting, "MEMORY_BUDGET", 1)
    model.register_forward_pre_hook(lambda layer, args: passes.append(1))
    adapting.adapt(model, [model[0], model[2]], lambda: [((x,), {})])
    assert len(passes) == 2 and model[0].weight_site.repairs.is_compensated
    assert_state(model, state_of(twin))


def test_a_wide_layer_is_taken_in_blocks(monkeypatch):
    monkeypatch.setattr(moments, "LARGEST_BLOCK", 20)
    plain, adapted = errors_without_and_with(*LAYERS["linear"])
    assert adapted < 0.75 * plain


def test_training_goes_on():
    x, labels = correlated(32, 6), paddle.randint(0, 3, [32])
    model = paddle_qat.quantize(mlp(), x, weight_bits=3, activation_bits=4)
    losses = train(paddle_qat.calibrate(model, [x], adapt_weights=True), x, labels, 60)
    assert losses[-1] < 0.9 * losses[0]


def test_layers_that_cannot_be_adapted_are_named():
    model = paddle_qat.quantize(mlp(), rules=[paddle_qat.Rule("2", weight_quantize_layer=DSQ)])
    with pytest.warns(UserWarning, match=r"plain rounding: '2' \(its quantizer"):
        paddle_qat.calibrate(model, [correlated(8, 6)], adapt_weights=True)


def test_an_interruption_leaves_the_model_as_it_was(monkeypatch):
    model = paddle_qat.quantize(mlp(), weight_bits=3)
    before, adapt_layer = state_of(model), adapting.adapt_layer

    def interrupt_at_the_second(layer, *more):
        if layer is model[2]:
            raise KeyboardInterrupt
        adapt_layer(layer, *more)

    monkeypatch.setattr(refitting, "adapt_layer", interrupt_at_the_second)
    with pytest.raises(KeyboardInterrupt):
        paddle_qat.calibrate(model, [correlated(8, 6)], adapt_weights=True)
    assert_state(model, before)
