import copy
import pickle

import numpy as np
import paddle
import pytest
from helpers import assert_state, mlp, state_of
from paddle import nn
from versions import needs_pickling

import paddle_qat
from paddle_qat import statistics
from paddle_qat.preprocess import PACT
from paddle_qat.quantizers import DSQ, Fixed, IntGrid, Quantizer


def test_its_numbers_are_those_of_numpy(kernel):
    fixed = Quantizer(IntGrid(4), Fixed(-2, 1.75))
    model, x = (
        paddle_qat.quantize(nn.Linear(8, 16), act_quantize_layer=fixed),
        paddle.randn([99, 8]),
    )

    def levels():
        weight = model.weight.numpy()
        return np.rint(weight / np.abs(weight).max(0) * 127)

    model(x)
    before = levels()
    model.weight.set_value(model.weight + 0.001 * paddle.randn([8, 16]))
    found = statistics(model)
    assert found["flipped"] == found["flipped/weight_site"] == np.mean(levels() != before) > 0.1
    assert found["clipped"] == pytest.approx(np.mean((x < -2.125).numpy() | (x > 1.875).numpy()))
    wanted = (x @ model.weight + model.bias).numpy()
    error = np.sqrt(np.mean((model.eval()(x).numpy() - wanted) ** 2)) / wanted.std()
    assert found["distance"] == pytest.approx(error, rel=0.01)
    assert statistics(model)["flipped"] == 0


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_drift_is_the_growth_of_a_range_since_the_start(is_calibrated):
    model, x = paddle_qat.quantize(mlp()), paddle.rand([64, 6])
    if is_calibrated:
        paddle_qat.calibrate(model, [x])
    for size in [1] + [2] * 60:
        model(x * size)
    assert statistics(model)["drift/0.input_site"] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    "settings",
    [
        {"weight_bits": 4, "activation_bits": 4},
        {"weight_bits": 1, "activation_bits": 1},
        {"target": "paddle"},
        {"recipe": "transformer"},
        {"recipe": "paddle"},
        {"act_preprocess_layer": PACT, "weight_quantize_layer": DSQ(4)},
    ],
    ids=["4 bits", "1 bit", "target", "transformer", "paddle", "plug-ins"],
)
def test_it_gives_finite_floats_and_changes_nothing(settings):
    x = paddle.randn([32, 6])
    model = paddle_qat.calibrate(paddle_qat.quantize(mlp(), x, **settings), [x]).train()
    model(x).sum().backward()
    before, found = state_of(model), statistics(model)
    assert {"distance", "clipped", "drift", "flipped"} <= found.keys()
    assert all(type(value) is float and np.isfinite(value) for value in found.values())
    assert_state(model, before)
    assert all(layer.training for layer in model.sublayers())


@needs_pickling
def test_no_copy_holds_the_last_batch():
    model, x = paddle_qat.quantize(mlp()), paddle.randn([32, 6])
    model(x)
    assert x.numpy().tobytes() not in pickle.dumps(model)
    with pytest.raises(ValueError, match="no training pass"):
        statistics(copy.deepcopy(model))
