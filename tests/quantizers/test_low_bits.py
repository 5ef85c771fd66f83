"""Learned ranges, the published quantizers, and what helps around training."""

import copy
import math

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
    relative_error,
    state_of,
    tensor,
    train,
)
from paddle import nn

import paddle_qat
from paddle_qat.preprocess import PACT
from paddle_qat.quantizers import DSQ, Binary, DoReFa, IntGrid, Learned, MinMax, Quantizer


def squared_error(quantizer, x):
    return (quantizer(x) - x).square().mean()


@pytest.mark.parametrize("symmetric", [True, False])
def test_learned_starts_at_the_least_squared_error(kernel, symmetric):
    x, grid = paddle.randn([40000]), IntGrid(2, symmetric, narrow=True)
    # Max (1960): three levels on a unit Gaussian leave at least 0.1902.
    assert squared_error(Quantizer(grid, Learned()), x).item() == pytest.approx(0.1902, rel=0.03)
    assert squared_error(Quantizer(grid, MinMax()), x).item() > 0.5


OPTIMIZERS = {
    "adam": lambda parameters: paddle.optimizer.Adam(3e-3, parameters=parameters),
    "momentum": lambda parameters: paddle.optimizer.Momentum(
        0.01, parameters=parameters, weight_decay=1e-3
    ),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_learned_follows_the_data_whatever_its_units(optimizer, unit):
    quantizer, x = Quantizer(IntGrid(3, symmetric=False), Learned()), paddle.randn([2000]) * unit
    best = squared_error(copy.deepcopy(quantizer), x).item()
    quantizer(x / 3)
    optimizer = OPTIMIZERS[optimizer](quantizer.parameters())
    assert squared_error(quantizer, x).item() > 3 * best
    for _ in range(200):
        (squared_error(quantizer, x) / unit**2).backward()
        optimizer.step()
        optimizer.clear_grad()
    assert squared_error(quantizer, x).item() < 1.6 * best


def test_learned_survives_an_absurd_step(kernel):
    quantizer, x = Quantizer(IntGrid(3), Learned()), paddle.randn([99])
    quantizer(x)
    for stretch in (-1e9, 1e9):
        quantizer.range.stretch.set_value(np.float32([[stretch]]))
        assert 0 < quantizer.step().item() < math.inf


def test_a_learned_weight_range_follows_a_weight_that_starts_at_zero():
    layer = paddle_qat.quantize(nn.Linear(50, 4, nn.initializer.Constant(0)), weight_bits=4)
    for unit in (0, 1e-4, 10):
        layer.weight.set_value(paddle.randn([50, 4]) * unit)
        layer(paddle.randn([2, 50]))
    assert relative_error(layer.weight_site(layer.weight).numpy(), layer.weight.numpy()) < 0.25


def test_two_default_bits_are_ternary():
    layer = paddle_qat.quantize(nn.Linear(50, 4), weight_bits=2)
    for column in layer.weight_site(layer.weight).numpy().T:
        assert_close(np.unique(column) / column.max(), [-1, 0, 1])


def test_dsq_known_answer():
    x = tensor([0.75, 0.25, -1, 9], True)
    y = DSQ(2, alpha=0.2, low=0, high=3)(x)
    y.sum().backward()
    assert_same(y.numpy(), [1, 0, 0, 3])
    assert_close(x.grad, [1.02995, 1.02995, 0, 0])


@pytest.mark.parametrize("bits", [1, 2, 8])
@pytest.mark.parametrize(
    "first", [lambda: paddle.randn([300]), lambda: paddle.ones([9]), lambda: paddle.zeros([9])]
)
def test_dsq_rounds_and_is_finite_from_its_first_call(bits, first):
    quantizer = DSQ(bits)
    assert np.isfinite(quantizer(first()).numpy()).all()
    y = quantizer(paddle.randn([3000]))
    (y * paddle.randn([3000])).sum().backward()
    assert 2 <= len(np.unique(y.numpy())) <= 2**bits
    assert np.isfinite(quantizer.change.grad.numpy()).all()
    assert quantizer.change.grad.numpy().all()


def test_dorefa_known_answers():
    weights = tensor([-1, -0.2, 0.1, 0.6], True)
    assert_close(DoReFa(2)(weights).numpy(), [-1, -1 / 3, 1 / 3, 1])
    y = DoReFa(1)(weights)
    y.sum().backward()
    assert_close(y.numpy(), [-0.475, -0.475, 0.475, 0.475])
    assert_same(weights.grad, [1] * 4)
    x = tensor([-1, 0.2, 0.6, 2], True)
    y = DoReFa(2, role="activation")(x)
    y.sum().backward()
    assert_close(y.numpy(), [0, 1 / 3, 2 / 3, 1])
    assert_same(x.grad, [0, 1, 1, 0])


def test_binary_weights_and_activations(kernel):
    layer = paddle_qat.quantize(
        nn.Linear(30, 4), weight_quantize_layer=Binary, act_quantize_layer=Binary
    )
    weight, x = layer.weight.numpy(), paddle.randn([200, 30])
    assert_close(layer.weight_site(layer.weight).numpy(), np.sign(weight) * np.abs(weight).mean(0))
    rectified = copy.deepcopy(layer.input_site)(nn.functional.relu(x)).numpy()
    assert_close(layer.input_site(x).numpy(), np.sign(x.numpy()) * 0.8, rtol=0.05)
    assert len(np.unique(rectified)) == 2
    assert rectified.min() == 0


@pytest.mark.parametrize("method", [DSQ, DoReFa, Binary])
@pytest.mark.parametrize("slot", ["weight_quantize_layer", "act_quantize_layer"])
def test_each_method_trains_in_each_slot(method, slot):
    x, labels = images(32), paddle.randint(0, 3, [32])
    model = nn.Sequential(conv(), nn.BatchNorm2D(4), nn.ReLU(), nn.Flatten(), nn.Linear(256, 3))
    paddle_qat.quantize(model, x, weight_bits=2, activation_bits=2, **{slot: method})
    losses = train(model, x, labels, 30)
    assert losses[-1] < 0.6 * losses[0]


@pytest.mark.parametrize("method", [DSQ, DoReFa, Binary])
def test_pact_gets_its_gradient_behind_each_method(method):
    layer = paddle_qat.quantize(
        nn.Linear(9, 1), act_preprocess_layer=PACT(2.0), act_quantize_layer=method
    )
    layer(paddle.rand([4, 9]))
    layer(paddle.rand([4, 9]) * 9).sum().backward()
    assert layer.input_site.preprocess.alpha.grad.item() != 0


@pytest.mark.parametrize("made_first", [True, False])
def test_distillation_is_the_divergence_from_the_earlier_float_model(made_first):
    model, x = mlp(), paddle.randn([5, 6])
    teacher = nn.functional.softmax(model(x) / 3).numpy()
    distill = paddle_qat.Distillation(model, temperature=3)
    paddle_qat.quantize(model, weight_bits=2, activation_bits=2)
    distill = distill if made_first else paddle_qat.Distillation(model, temperature=3)
    model[0].weight.set_value(model[0].weight * 2)
    logits = model(x)
    student = nn.functional.softmax(logits / 3).numpy()
    loss = distill(logits, x)
    assert_close(loss.item(), 9 * (teacher * np.log(teacher / student)).sum(1).mean(), rtol=1e-4)
    loss.backward()
    assert model[0].weight.grad.abs().sum() > 0
    with pytest.raises(ValueError, match=r"shapes \[\[5, 6\]\]"):
        distill(x, x)


def test_distillation_of_other_outputs():
    model, x = mlp(), paddle.randn([5, 6])
    assert_close(paddle_qat.Distillation(model, loss="mse")(model(x) + 2, x).item(), 4)


def test_reestimated_statistics_are_those_of_the_quantized_layer():
    model, x = nn.Sequential(conv(), batch_norm(), nn.ReLU(), conv()), images(24) + 1
    paddle_qat.calibrate(paddle_qat.quantize(model, x, weight_bits=2), [x])
    before = state_of(model)
    paddle_qat.reestimate_batch_norm(model, [x[:4], x[4:]])
    assert model.training and model[1].training
    y = model.eval()[0](x).numpy()
    assert_close(model[1]._mean.numpy(), y.mean((0, 2, 3)))
    assert_close(model[1]._variance.numpy(), y.var((0, 2, 3)))
    changed = {key for key, value in state_of(model).items() if (value != before[key]).any()}
    assert changed == {"1._mean", "1._variance"}


def test_a_failed_reestimation_changes_nothing():
    model = nn.Sequential(conv(), batch_norm())
    before = state_of(model)
    with pytest.raises(ValueError, match="batch 1"):
        paddle_qat.reestimate_batch_norm(model, [images(), images(channels=3)])
    assert_state(model, before)
    with pytest.raises(ValueError, match="no BatchNorm"):
        paddle_qat.reestimate_batch_norm(mlp(), [paddle.randn([2, 6])])
