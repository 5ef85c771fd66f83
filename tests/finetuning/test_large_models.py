"""A large model's weights are shared with the teacher, and what backward needs waits on disk."""

import copy

import numpy as np
import paddle
import pytest
from helpers import assert_close, relative_error
from paddle import nn

import paddle_qat
from paddle_qat._finetuning.output_scales import OutputScales
from paddle_qat._finetuning.recovery import Recovery
from paddle_qat._paddle import spilling
from paddle_qat._runtime import modes


@pytest.fixture(autouse=True)
def everything_is_large(monkeypatch):
    monkeypatch.setattr(modes, "_LARGE_MODEL", 0)
    monkeypatch.setattr(spilling, "_BYTES_FOR_BACKWARD", 0)


def network():
    layers = nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU(), nn.Linear(256, 256)
    return nn.Sequential(*layers, nn.GELU(), nn.Linear(256, 8)).eval()


def batches(count):
    mixing = np.random.default_rng(0).standard_normal((24, 256), np.float32)
    return [paddle.randn([96, 24]) @ paddle.to_tensor(mixing) for _ in range(count)]


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("recipe", [None, "transformer"])
def test_large_weights_keep_their_values_while_the_rest_learns(bits, recipe, monkeypatch):
    model, (x, *data), seen = network(), batches(21), []
    expected, weight, norm = model(x).numpy(), model[0].weight.numpy(), model[1].weight.numpy()
    options = {"recipe": recipe} if recipe else {}
    paddle_qat.quantize(model, x, weight_bits=bits, target="onnxruntime", **options)
    before = relative_error(paddle_qat.calibrate(copy.deepcopy(model), data)(x), expected)
    learning = [not parameter.stop_gradient for parameter in model.parameters()]
    judge = Recovery.keep_if_better

    def note_and_judge(self, *distance):
        seen.append((self.original, model[1].weight.numpy()))
        judge(self, *distance)

    monkeypatch.setattr(Recovery, "keep_if_better", note_and_judge)
    paddle_qat.finetune(model, data, steps=12)
    teacher, trained_norm = seen[-1]
    assert teacher[0].weight is model[0].weight and (trained_norm != norm).any()
    np.testing.assert_array_equal(teacher[1].weight.numpy(), norm)
    np.testing.assert_array_equal(model[0].weight.numpy(), weight)
    assert [not parameter.stop_gradient for parameter in model.parameters()] == learning
    assert relative_error(model(x), expected) < 1.1 * before


def test_a_budget_is_met_without_copies_of_the_weights():
    model, (x, *data) = network(), batches(5)
    expected, weight = model(x).numpy(), model[3].weight.numpy()
    paddle_qat.quantize(model, x, weight_bits=2, target="onnxruntime")
    result = paddle_qat.finetune(
        model, data, steps=2, metric=lambda m: -relative_error(m(x), expected), max_drop=0.05
    )
    assert result.budget_met and result.added_rules
    np.testing.assert_array_equal(model[3].weight.numpy(), weight)


def test_gradients_are_the_same_from_disk(monkeypatch):
    model, x, loads = network(), batches(1)[0], []
    load = np.load
    monkeypatch.setattr(np, "load", lambda file: loads.append(file) or load(file))

    def loss():
        hidden = model[:4](x)
        return (hidden.T[1:] @ hidden[:, 3:]).square().mean() + model(x).square().mean()

    expected = paddle.grad([loss()], model.parameters())
    with spilling.saved_tensors_spilled(model.parameters()):
        spilled = loss()
    model[0].bias.sum().backward()
    first, *others = model.parameters()
    for actual, wanted in zip(spilling.spilled_gradients(spilled, others, [first]), expected[1:]):
        assert_close(actual, wanted.numpy())
    assert loads and model[0].bias.grad.tolist() == [1] * 256
    assert sum(parameter.grad is not None for parameter in model.parameters()) == 1


def test_learned_scales_fold_into_the_steps_and_keep_the_integers():
    model, (x, *data) = network(), batches(5)
    paddle_qat.quantize(model, x, weight_bits=4, target="onnxruntime", recipe="transformer")
    layer = paddle_qat.calibrate(model, data)[0]
    layer.bias.set_value(paddle.randn([256]))
    scales, before = OutputScales([layer]), layer.weight_site(layer.weight).numpy()
    (growth,) = scales.parameters
    growth.set_value(wanted := paddle.uniform([256], min=-0.2, max=0.2))
    with scales.applied():
        expected = layer(x).numpy()
    scales.fold()
    assert relative_error(layer.weight_site(layer.weight), before * (1 + wanted.numpy())) < 1e-5
    assert relative_error(layer(x), expected) < 1e-5
