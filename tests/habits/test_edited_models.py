"""What users do to a model after ``quantize``: freeze, prune, merge, copy, and share it."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
from helpers import (
    Net,
    assert_same,
    batch_norm,
    conv,
    images,
    mlp,
    no_warnings,
    relative_error,
    report,
    train,
)
from paddle import nn
from versions import PICKLED

import paddle_qat
from paddle_qat.preprocess import PACT
from paddle_qat.quantizers import DSQ, FloatGrid, IntGrid, MinMax, Quantizer

LEARNING = {
    "learned": {"weight_bits": 4},
    "PACT": {"weight_preprocess_layer": PACT(0.3)},
    "DSQ": {"weight_quantize_layer": DSQ(3)},
}


def some_steps(model, optimizer=None):
    return train(model, paddle.randn([32, 6]), paddle.randint(0, 3, [32]), 6, optimizer)


@pytest.mark.parametrize("how", ["before", "after", "rate"])
@pytest.mark.parametrize("options", LEARNING)
def test_a_frozen_weight_keeps_its_quantized_values(options, how, kernel):
    def freeze():
        for parameter in (model[0].weight, model[0].bias):
            if how == "rate":
                parameter.optimize_attr["learning_rate"] = 0.0
            else:
                parameter.trainable = False

    model, x = mlp(), paddle.randn([8, 6])
    if how == "before":
        freeze()
    paddle_qat.quantize(model, activation_bits=None, **LEARNING[options])
    optimizer = paddle.optimizer.AdamW(0.01, parameters=model.parameters())
    some_steps(model, optimizer)
    freeze()
    before = model[0](x).numpy()
    some_steps(model, optimizer)
    assert_same(model[0](x), before)


def test_a_range_trains_again_with_its_weight():
    model = mlp()
    model[0].weight.stop_gradient = True
    stretch = paddle_qat.quantize(model, weight_bits=4)[0].weight_site.parameters()[0]
    assert stretch.stop_gradient
    model[0].weight.stop_gradient = False
    some_steps(model)
    assert stretch.abs().max() > 0


@pytest.mark.parametrize("bits", [1, 4, 8])
@pytest.mark.parametrize("pattern", ["random", "2:4"])
def test_adapting_keeps_pruned_weights_at_zero(pattern, bits):
    model = nn.Sequential(conv(8, 4), batch_norm())
    kept = (
        np.random.rand(4, 8, 3, 3) < 0.3
        if pattern == "random"
        else np.arange(8)[:, None, None] % 4 < 2
    )
    kept = np.broadcast_to(kept, (4, 8, 3, 3))
    model[0].weight.set_value(model[0].weight.numpy() * kept)
    x = images(16, 1) + 0.2 * images(16, 8)
    paddle_qat.calibrate(paddle_qat.quantize(model, x, weight_bits=bits), [x], adapt_weights=True)
    assert not model[0].weight.numpy()[~kept].any()
    assert np.mean(model[0].weight.numpy()[kept] != 0) > 0.7


class Mergeable(nn.Layer):
    def __init__(self, activate):
        super().__init__()
        self.conv, self.norm = conv(32, 32, bias_attr=False), batch_norm(32)
        self.act, self.has_norm = nn.ReLU() if activate else nn.Identity(), True

    def forward(self, x):
        x = self.conv(x)
        return self.act(self.norm(x) if self.has_norm else x)

    def merge(self, how):
        gain = self.norm.weight / (self.norm._variance + 1e-5).sqrt()
        self.conv.weight.set_value(self.conv.weight * gain.reshape([-1, 1, 1, 1]))
        self.conv.bias = self.conv.create_parameter([32], is_bias=True)
        self.conv.bias.set_value(self.norm.bias - self.norm._mean * gain)
        self.has_norm = how == "identity"
        if how == "identity":
            self.norm = nn.Identity()
        elif how == "deleted":
            del self.norm


@pytest.mark.parametrize("recipe", ["default", "paddle"])
@pytest.mark.parametrize(
    ("how", "activate"),
    [("identity", True), ("identity", False), ("deleted", True), ("bypassed", True)],
)
def test_a_batch_norm_that_the_user_merges(how, activate, recipe, tmp_path):
    x, model = images(8, 32), nn.Sequential(Mergeable(activate), Mergeable(True))
    expected = paddle_qat.calibrate(paddle_qat.quantize(model, x, recipe=recipe), [x]).eval()(x)
    for block in model:
        block.merge(how)
    with pytest.warns(UserWarning, match="is not folded any more"):
        result = paddle_qat.export(model, tmp_path / "m.onnx", [x])
    assert result.size < 0.4 * result.float_size
    assert "0.conv" in result.integer_layers
    assert not result.float_sites
    assert relative_error(model(x), expected) < 0.01
    assert not report(model, "folds")


def test_a_batch_norm_that_is_replaced_by_a_new_one_stays_folded(tmp_path):
    x, model = images(8, 32), nn.Sequential(Mergeable(False), Mergeable(True))
    paddle_qat.calibrate(paddle_qat.quantize(model, x), [x])
    model[0].norm = batch_norm(32)
    with no_warnings():
        result = paddle_qat.export(model, tmp_path / "m.onnx", [x])
    assert len(report(model, "folds")) == 2
    assert "0.conv" in result.integer_layers


def test_a_float_copy_of_a_folded_weight_is_reported(tmp_path):
    model = Net(lambda m, x: m.norm(y := m.conv(x)) + y.detach(), conv=conv(), norm=batch_norm())
    paddle_qat.calibrate(paddle_qat.quantize(model, images()), [images()])
    result = paddle_qat.export(model, tmp_path / "m.onnx", [images()])
    assert "float copy" in result.float_sites["the weight of 'conv'"]


@pytest.mark.parametrize("twin", [copy.deepcopy, PICKLED])
def test_a_copy_that_is_made_while_disabled(twin):
    x, model = paddle.randn([64, 6]), nn.Sequential(mlp(), nn.Softmax())
    paddle_qat.reduce_precision(paddle_qat.quantize(model, x, weight_bits=3), FloatGrid.e4m3())
    expected = paddle_qat.calibrate(model, [x]).eval()(x)
    with paddle_qat.disabled(model):
        copied = twin(model)
        assert relative_error(model(x), expected) > 0.01
    assert_same(copied(x), expected)


@pytest.mark.parametrize("options", LEARNING)
def test_an_optimizer_from_before_quantize_is_warned_of(options):
    model = mlp()
    early = paddle.optimizer.Adam(parameters=model.parameters())
    paddle_qat.quantize(model, **LEARNING[options])
    with no_warnings():
        some_steps(copy.deepcopy(model))
    with pytest.warns(UserWarning, match="Make it after paddle_qat.quantize"):
        some_steps(model, early)


def test_evaluation_follows_a_setting_that_is_no_tensor():
    x = paddle.randn([8, 6])
    quantizer = Quantizer(IntGrid(8), MinMax())
    model = paddle_qat.quantize(mlp(), weight_quantize_layer=quantizer, activation_bits=None).eval()
    with paddle.no_grad():
        before = model(x)
        model[0].weight_site.quantizer.range.clipping_coeff = 0.5
        after = model(x)
    assert_same(after, model(x))
    assert relative_error(after, before) > 0.05


@pytest.mark.parametrize("target", [None, "onnxruntime"])
def test_threads_that_evaluate_one_model_get_what_one_thread_does(target):
    def function(m, x):
        return m.last(m.relu(m.conv(m.relu(m.norm(m.first(x))) * 20) * 2 + 1))

    layers = {"first": conv(), "norm": batch_norm(), "conv": conv(), "last": conv()}
    model, batches = Net(function, relu=nn.ReLU(), **layers), [images() for _ in range(60)]
    paddle_qat.quantize(model, batches[0], target=target, weight_bits=4)
    paddle_qat.calibrate(model, batches[:2]).eval()
    expected = [model(x).numpy() for x in batches]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(lambda x: model(x).numpy(), batches)), expected)
    assert model.first.weight is model.first._parameters["weight"]
