"""The default recipe, rules, and the switches."""

import json

import numpy as np
import paddle
import pytest
from helpers import (
    assert_close,
    assert_same,
    assert_state,
    batch_norm,
    conv,
    images,
    mlp,
    no_warnings,
    report,
    skipped,
    state_of,
    structure_of,
    tensor,
    train,
)
from paddle import nn

import paddle_qat
from paddle_qat import Quantizable, Rule
from paddle_qat.preprocess import PACT

LeNet = paddle.vision.models.LeNet


def bits_of(model, role):
    return {site["layer"]: site["bits"] for site in report(model, "sites") if site["role"] == role}


def test_the_default_recipe_matches_numpy_from_the_first_batch(kernel):
    layer = nn.Linear(16, 5, bias_attr=nn.initializer.Normal())
    x, weight = np.random.randn(8, 16).astype("float32") + 1, layer.weight.numpy()
    weight_step = np.abs(weight).max(axis=0) / 127
    step = (x.max() - x.min()) / 255
    zero_point = np.round(-x.min() / step)
    integers = np.clip(np.round(x / step) + zero_point, 0, 255)
    expected = (integers - zero_point) * step @ (np.round(weight / weight_step) * weight_step)
    y = paddle_qat.quantize(layer)(tensor(x))
    assert_close(y.numpy(), expected + layer.bias.numpy(), atol=1e-5)


@pytest.mark.parametrize("recipe", ["default", "paddle", "tensorflow"])
@pytest.mark.parametrize("bits", range(1, 17))
def test_every_bit_width_is_finite(recipe, bits):
    model, x = nn.Sequential(conv(), batch_norm(), nn.ReLU(), conv()), images()
    paddle_qat.quantize(model, x, recipe=recipe, weight_bits=bits, activation_bits=bits)
    y = model(x)
    y.square().sum().backward()
    for values in (y, model.eval()(x), *(p.grad for p in model.parameters() if p.trainable)):
        assert np.isfinite(values.numpy()).all()
    assert y.std() > 0 or (recipe, bits) == ("tensorflow", 1)  # Its one step spans the range.


def test_bad_batches_do_not_harm_a_model(kernel):
    model, x = paddle_qat.quantize(mlp()), paddle.randn([4, 6])
    model(x)
    assert model(paddle.zeros([0, 6])).shape == [0, 3]
    spoiled = x.clone()
    spoiled[0, 0], spoiled[1, 0] = np.nan, np.inf
    assert np.isnan(model[0](spoiled).numpy()).any(axis=1).tolist() == [True, False, False, False]
    with paddle_qat.disabled(model):
        expected = model(x).numpy()
    assert_close(model.eval()(x).numpy(), expected, atol=0.2)


def test_evaluating_first_warns_once_for_the_model():
    model, x = LeNet().eval(), images(2, 1, 28)
    expected = model(x).numpy()
    paddle_qat.quantize(model)
    with pytest.warns(UserWarning, match="'features.0'.*calibrate") as caught:
        y = model(x), model(x)
    assert len(caught) == 1
    assert_close(y[0].numpy(), expected, atol=0.05 * np.abs(expected).max())


def test_later_rules_override_setting_by_setting():
    rules = [
        Rule(nn.Linear, weight_bits=4, activation_bits=5),
        Rule("fc.[12]", weight_bits=6),
        Rule(lambda name, layer: name == "fc.2", activation_bits=None),
        Rule("features", skip=True),
        Rule(lambda layer: getattr(layer, "_in_channels", 0) == 6, skip=False),
    ]
    model = paddle_qat.quantize(LeNet(), rules=rules)
    assert bits_of(model, "weight") == {"features.3": 8, "fc.0": 4, "fc.1": 6, "fc.2": 6}
    assert bits_of(model, "input") == {"features.3": 8, "fc.0": 5, "fc.1": 5}
    assert skipped(model) == {"features.0": "skipped by Rule('features', skip=True)"}
    assert report(model, "sites")[4]["rule"] == "Rule('fc.[12]', weight_bits=6)"
    assert type(model.features[0]) is nn.Conv2D


def test_a_rule_can_remove_a_plugin():
    rules = [Rule("0", act_preprocess_layer=None)]
    model = paddle_qat.quantize(mlp(), act_preprocess_layer=PACT, rules=rules)
    assert [site["preprocess"] for site in report(model, "sites")] == [None, None, None, "PACT"]


def test_a_rule_without_effect_is_reported():
    with pytest.warns(UserWarning, match="Rule.ReLU.* has no effect"):
        paddle_qat.quantize(mlp(), rules=[Rule(nn.ReLU, activation_bits=4)])


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"weight_bits": 17}, ValueError, "weight_bits.*1 to 16"),
        ({"activation_bits": 8.0}, TypeError, "activation_bits.*1 to 16"),
        ({"weight_bits": True}, TypeError, "weight_bits"),
        ({"weight_bit": 4}, TypeError, "Did you mean 'weight_bits'"),
        ({"recipe": "tf"}, ValueError, "recipe.*'default', 'paddle', 'tensorflow'"),
        ({"quant_delay": -1}, ValueError, "quant_delay"),
        ({"freeze_bn_delay": 1.5}, TypeError, "freeze_bn_delay"),
        ({"rules": ["fc.0"]}, TypeError, "list of paddle_qat.Rule"),
        ({"rules": [Rule("feature.0", skip=True)]}, ValueError, "Did you mean 'features.0'"),
    ],
)
def test_bad_options_leave_the_model_as_it_was(options, error, words):
    model = LeNet()
    before = structure_of(model)
    with pytest.raises(error, match=words):
        paddle_qat.quantize(model, **options)
    assert structure_of(model) == before


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: Rule(3), "glob"),
        (lambda: Rule(nn.ReLU()), "glob"),
        (lambda: Rule("a", bits=4), "no option 'bits'.*weight_bits"),
        (lambda: Rule("a", skip="yes"), "skip"),
        (lambda: paddle_qat.quantize(LeNet), "instance of paddle.nn.Layer"),
    ],
)
def test_bad_types_are_named(build, words):
    with pytest.raises(TypeError, match=words):
        build()


def test_the_mixin():
    class Model(Quantizable, LeNet):
        pass

    model = Model()
    assert model.quantize(weight_bits=5) is model
    assert set(bits_of(model, "weight").values()) == {5}
    assert not hasattr(nn.Layer, "quantize")


class Counting(nn.Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", paddle.zeros([1]))

    def forward(self, x):
        if self.training:
            self.count.add_(paddle.ones([1]))
        return x


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("norm", [nn.BatchNorm2D, nn.BatchNorm])
def test_freeze_stops_ranges_and_statistics_but_not_weights(kernel, bits, norm):
    x, labels = images(), paddle.randint(0, 3, [4])
    model = nn.Sequential(conv(), norm(4), nn.ReLU(), nn.Flatten(), nn.Linear(256, 3))
    paddle_qat.quantize(
        model,
        x,
        weight_bits=bits,
        activation_bits=bits,
        act_preprocess_layer=PACT(1.0),
        weight_preprocess_layer=Counting,
    )
    optimizer = paddle.optimizer.AdamW(1e-2, parameters=model.parameters())
    train(model, x, labels, 2, optimizer)
    before = state_of(paddle_qat.freeze(model))
    train(model.train(), x * 3, labels, 2, optimizer)
    moved = {key for key, value in state_of(model).items() if (value != before[key]).any()}
    assert moved == {f"{index}.{name}" for index in "014" for name in ("weight", "bias")}


def test_freezing_a_float_model_is_refused():
    with pytest.raises(ValueError, match=r"quantize\(model\) first"):
        paddle_qat.freeze(mlp())


def test_disabled_computes_in_float_and_changes_nothing():
    model, x = mlp(), paddle.randn([4, 6])
    expected = model(x).numpy()
    paddle_qat.quantize(model, x, weight_bits=2, act_preprocess_layer=PACT(0.1), quant_delay=1)
    before = state_of(model)
    with pytest.raises(KeyError), no_warnings(), paddle_qat.disabled(model):
        with paddle_qat.disabled(model):
            pass
        assert_same(model(x).numpy(), expected)
        raise KeyError
    assert_state(model, before)
    assert np.abs(model(x).numpy() - expected).max() > 0.1


def test_summary_as_text_and_as_a_file(tmp_path):
    model = paddle_qat.quantize(LeNet(), rules=[Rule("fc.2", skip=True)])
    summary = paddle_qat.summary(model)
    assert "fc.2   skipped by Rule('fc.2', skip=True)" in str(summary)
    summary.save(tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text()) == summary.to_dict()
    assert list(bits_of(model.fc, "weight")) == ["0", "1"]
    assert skipped(model.fc) == {"2": "quantize was not called on it"}
