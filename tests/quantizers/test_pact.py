import numpy as np
import paddle
import pytest
from helpers import assert_close, assert_same, mlp, tensor

import paddle_qat
from paddle_qat import ImperativeQuantAware
from paddle_qat.preprocess import PACT
from paddle_qat.quantizers import Fixed, IntGrid, Quantizer


@pytest.mark.parametrize(
    ("two_sided", "y", "x_gradient", "alpha_gradient"),
    [
        (True, [-2, -1, 0, 1, 2, 2], [0, 2, 3, 4, 0, 0], 10),
        (False, [0, 0, 0, 1, 2, 2], [0, 0, 3, 4, 0, 0], 11),
    ],
)
def test_formula_and_gradients(kernel, two_sided, y, x_gradient, alpha_gradient):
    pact, x = PACT(2.0, two_sided=two_sided), tensor([-3, -1, 0, 1, 2, 5], True)
    result = pact(x)
    result.backward(tensor([1, 2, 3, 4, 5, 6]))
    assert_same(result.numpy(), y)
    assert_same(x.grad, x_gradient)
    assert pact.alpha.grad.item() == alpha_gradient


def test_nan_stays_nan(kernel):
    assert_same(PACT()(tensor([np.nan, np.inf])).numpy(), [np.nan, 20])


def test_alpha_from_the_first_useful_batch(kernel):
    pact = PACT(alpha=None).eval()
    assert pact(tensor([99])).item() == 99
    pact.train()
    for batch in ([0, np.nan], [1, -3, np.inf], [7]):
        pact(tensor(batch))
    resumed = PACT(alpha=None)
    resumed.set_state_dict(pact.state_dict())
    assert resumed(tensor([50])).item() == 3


def test_alpha_stays_positive_and_recovers(kernel):
    pact = PACT(1.0)
    optimizer = paddle.optimizer.SGD(100.0, parameters=pact.parameters())
    pact(tensor([5])).backward()
    optimizer.step()
    optimizer.clear_grad()
    y = pact(tensor([5]))
    assert 0 < y.item() == pact.alpha.item()
    (-y).backward()
    optimizer.step()
    assert pact.alpha.item() > 99


def test_learning_rate_multiplier_and_regularizer(kernel):
    pact = PACT(2.0, learning_rate=10, regularizer=0.5)
    pact(tensor([5])).backward()
    paddle.optimizer.SGD(0.01, parameters=pact.parameters()).step()
    assert_close(pact.alpha.numpy(), [2 - 0.1 * (1 + 0.5 * 2)])


def _paddle_types(weight, activation):
    def quantize(model, **settings):
        qat = ImperativeQuantAware(
            weight_quantize_type=weight, activation_quantize_type=activation, **settings
        )
        return qat.quantize(model)

    return quantize


@pytest.mark.parametrize(
    "quantize",
    [
        paddle_qat.quantize,
        lambda m, **s: paddle_qat.quantize(m, weight_bits=2, activation_bits=2, **s),
        lambda m, **s: paddle_qat.quantize(m, recipe="tensorflow", **s),
        lambda m, **s: paddle_qat.quantize(
            m, act_quantize_layer=Quantizer(IntGrid(4), Fixed(-0.01, 0.01)), **s
        ),
        _paddle_types("abs_max", "moving_average_abs_max"),
        _paddle_types("channel_wise_abs_max", "abs_max"),
        _paddle_types("lsq_weight", "lsq_act"),
    ],
)
def test_alpha_gets_its_whole_gradient_behind_every_quantizer(kernel, quantize):
    layer = quantize(paddle.nn.Linear(4, 1), act_preprocess_layer=PACT(0.5))
    layer.weight.set_value(np.ones((4, 1), "float32"))
    layer(tensor([[0.01, 0.02, -0.01, 0.01]]))  # The range is now far below alpha.
    layer(tensor([[3, 4, 5, 0.1]])).backward()
    weight = layer.weight_site(layer.weight).numpy()[0, 0]
    assert layer.input_site.preprocess.alpha.grad.item() == pytest.approx(3 * weight)


def test_a_checkpoint_trained_with_pact_loads_without_it():
    trained = paddle_qat.quantize(mlp(), act_preprocess_layer=PACT)
    x = paddle.randn([5, 6])
    trained(x)
    rebuilt = paddle_qat.quantize(mlp())
    missing, unexpected = rebuilt.set_state_dict(trained.state_dict())
    assert missing == []
    assert unexpected == ["0.input_site.preprocess.alpha", "2.input_site.preprocess.alpha"]
    assert_same(rebuilt.eval()(x).numpy(), trained.eval()(x).numpy())


@pytest.mark.parametrize(
    "options", [{"alpha": 0}, {"alpha": "1"}, {"learning_rate": -1}, {"regularizer": "l2"}]
)
def test_bad_options_are_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        PACT(**options)
