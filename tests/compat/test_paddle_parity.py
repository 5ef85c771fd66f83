"""Our ImperativeQuantAware beside Paddle's."""

import copy
import inspect

import numpy as np
import paddle
import pytest
from helpers import Net, assert_close, decoder, images, mlp, relative_error, skipped, train
from paddle import nn
from paddle.nn.quant import quant_layers
from paddle.quantization import ImperativeQuantAware as BuiltIn

from paddle_qat import ImperativeQuantAware, wrappers


class Halve(nn.Layer):
    def forward(self, x):
        return x / 2


class Coarse(nn.Layer):
    def forward(self, x):
        return x + ((x * 8).round() / 8 - x).detach()


def mixed_model():
    model = nn.Sequential(nn.Conv2D(2, 4, 3), nn.ReLU(), nn.Conv2D(4, 1, 3, padding=2), decoder())
    model[2].skip_quant = True
    for layer in (model[0], model[3][0]):  # Without a bias, sums on a grid tie with ReLU's kink.
        layer.bias.set_value(paddle.rand(layer.bias.shape))
    return model


def test_the_signature_is_paddles():
    ours, theirs = (inspect.signature(cls).parameters for cls in (ImperativeQuantAware, BuiltIn))
    assert list(ours) == [*theirs, "rules"]
    for name, parameter in theirs.items():
        assert ours[name].default == parameter.default


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight_quantize_type": "channel_wise_abs_max"},
        {"weight_bits": 4, "activation_bits": 3, "moving_rate": 0.5},
        {"weight_bits": 16, "activation_bits": 16},
        {"quantizable_layer_type": ["Linear", nn.Conv2DTranspose]},
        {"weight_preprocess_layer": Halve, "act_preprocess_layer": Halve},
        {"weight_quantize_layer": Coarse, "act_quantize_layer": Coarse},
        {"onnx_format": True},
    ],
    ids=str,
)
def test_outputs_and_gradients_are_the_built_ins(kernel, options):
    theirs = mixed_model()
    ours = copy.deepcopy(theirs)
    pairs = list(zip(ours.parameters(), theirs.parameters()))
    BuiltIn(**options).quantize(theirs)
    assert ImperativeQuantAware(**options).quantize(ours) is ours
    for step in range(4):
        if step == 3:
            ours.eval(), theirs.eval()
        x = images(2, 2) * (step + 1)
        outputs = [model(x) for model in (ours, theirs)]
        assert relative_error(outputs[0].numpy(), outputs[1].numpy()) < 1e-4
        for y in outputs if step < 3 else ():
            y.square().sum().backward()
    for our, their in pairs:
        assert relative_error(our.grad, their.grad) < 1e-4


@pytest.mark.parametrize("op", ["add", "subtract", "multiply", "divide", "matmul"])
def test_functional_layers_give_the_built_ins_numbers(op):
    theirs = Net(lambda m, x: m.op(m.fc(x), x + 9), fc=nn.Linear(4, 4), op=getattr(nn.quant, op)())
    ours = ImperativeQuantAware(activation_bits=6).quantize(copy.deepcopy(theirs))
    BuiltIn(activation_bits=6).quantize(theirs)
    x = paddle.randn([4, 4])
    assert_close(ours(x).numpy(), theirs(x).numpy())


@pytest.mark.parametrize(
    ("name", "build", "shape"),
    [
        ("QuantizedLinear", lambda: nn.Linear(8, 3), [2, 8]),
        ("QuantizedConv2D", lambda: nn.Conv2D(4, 2, 3, groups=2), [2, 4, 5, 5]),
        ("QuantizedConv2DTranspose", lambda: nn.Conv2DTranspose(4, 2, 3, 2), [2, 4, 5, 5]),
    ],
)
@pytest.mark.parametrize(
    "arguments", [(), (4, 5, 0.5, "channel_wise_abs_max", "moving_average_abs_max", Halve, Halve)]
)
def test_wrappers_built_from_a_layer(name, build, shape, arguments):
    layer, x = build(), paddle.randn(shape)
    float_output = layer(x).numpy()
    ours = getattr(wrappers, name)(layer, *arguments)
    assert_close(ours(x).numpy(), getattr(quant_layers, name)(layer, *arguments)(x).numpy())
    assert ours.weight is layer.weight
    assert_close(layer(x).numpy(), float_output)
    assert list(layer.state_dict()) == ["weight", "bias"]


def test_a_wrapper_refuses_another_kind_of_layer():
    with pytest.raises(TypeError, match=r"nn\.Conv2D, got Linear"):
        wrappers.QuantizedConv2D(nn.Linear(2, 2))


def test_activation_abs_max_is_dynamic():
    layer = nn.Linear(5, 5, weight_attr=nn.initializer.Assign(np.eye(5, dtype="float32")))
    ImperativeQuantAware(activation_quantize_type="abs_max", activation_bits=3).quantize(layer)
    x = np.random.randn(2, 5).astype("float32") * 50
    step = np.abs(x).max() / 3
    assert_close(layer.eval()(paddle.to_tensor(x)).numpy(), np.round(x / step) * step)


@pytest.mark.parametrize("weight_type", ["lsq_weight", "channel_wise_lsq_weight"])
def test_lsq_types_train(kernel, weight_type):
    model = ImperativeQuantAware(
        weight_quantize_type=weight_type, activation_quantize_type="lsq_act", weight_bits=4
    ).quantize(decoder())
    x, labels = images(16, 1), paddle.randint(0, 10, [16])
    model(x)
    steps = {name: p.numpy() for name, p in model.named_parameters() if name.endswith("step")}
    channels = 10 if weight_type.startswith("channel") else 1
    assert steps["3.weight_site.quantizer.range.step"].size == channels
    losses = train(model, x, labels, 15, paddle.optimizer.Adam(1e-3, parameters=model.parameters()))
    assert losses[-1] < losses[0] * 0.7
    assert len(steps) == 4
    assert all((model.state_dict()[name].numpy() != old).any() for name, old in steps.items())


def test_layers_left_out_are_reported():
    model = ImperativeQuantAware(["Conv2D", "Linear"]).quantize(mixed_model())
    assert skipped(model) == {"2": "skip_quant is True", "3.0": "not in quantizable_layer_type"}


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"weight_quantize_type": "absmax"}, ValueError, "weight_quantize_type.*'abs_max'"),
        ({"activation_quantize_type": "lsq_weight"}, ValueError, "activation_q.*'lsq_act'"),
        ({"quantizable_layer_type": ["Conv2d"]}, ValueError, "Did you mean 'Conv2D'"),
        ({"quantizable_layer_type": "Linear"}, TypeError, "must be a list"),
        ({"weight_bits": 0}, ValueError, "weight_bits.*1 to 16"),
        ({"moving_rate": 2}, ValueError, "moving_rate.*0 to 1"),
        ({"fuse_conv_bn": "no"}, TypeError, "fuse_conv_bn.*True or False"),
    ],
)
def test_bad_options_fail_in_the_constructor(options, error, words):
    with pytest.raises(error, match=words):
        ImperativeQuantAware(**options).quantize(mlp())
