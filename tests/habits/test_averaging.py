"""An average of state dicts, as the suites keep, computes like the model."""

import copy

import numpy as np
import paddle
import pytest
from helpers import assert_close, assert_same, mlp, no_warnings, relative_error, state_of

import paddle_qat
from paddle_qat import ImperativeQuantAware, load_state_dict
from paddle_qat.preprocess import PACT
from paddle_qat.quantizers import DSQ, GetBounds, IntGrid, Quantizer
from paddle_qat.slim import QAT


def with_options(**options):
    return lambda model, x: paddle_qat.quantize(model, x, **options)


WAYS = {
    "8 bits": with_options(),
    "4 bits": with_options(weight_bits=4, activation_bits=4),
    "target": with_options(target="onnxruntime"),
    "tensorflow": with_options(recipe="tensorflow"),
    "delay": with_options(quant_delay=1, freeze_bn_delay=5),
    "PACT": with_options(act_preprocess_layer=PACT(None)),
    "DSQ": with_options(weight_quantize_layer=DSQ, act_quantize_layer=DSQ, activation_bits=4),
    "GetBounds": with_options(act_quantize_layer=Quantizer(IntGrid(4), GetBounds())),
    "LSQ": lambda model, x: ImperativeQuantAware(["Linear"], "lsq_weight", "lsq_act").quantize(
        model
    ),
    "window": lambda model, x: QAT({"activation_quantize_type": "range_abs_max"}).quantize(model),
}


def averaged(model, x, kind):
    """The weights and the data stay the same, so the result should too."""
    decay, steps = 0.9998, 20
    share = int(kind == "from the start")
    average = {key: value.detach() * share for key, value in model.state_dict().items()}
    for _ in range(steps):
        model(x)
        for key, value in model.state_dict().items():
            average[key] = decay * average[key] + (1 - decay) * value.detach()
    if kind == "corrected":
        return {key: value / (1 - decay**steps) for key, value in average.items()}
    return average


@pytest.mark.parametrize("kind", ["from the start", "corrected"])
@pytest.mark.parametrize("way", WAYS)
def test_a_moving_average(way, kind, kernel):
    x = paddle.randn([256, 6])
    model = WAYS[way](mlp(), x)
    copies = [copy.deepcopy(model).eval() for _ in range(2)]
    average = averaged(model, x, kind)
    with no_warnings():
        copies[0].set_state_dict(average)
        load_state_dict(copies[1], average)
        results = [each(x).numpy() for each in copies]
    expected = model.eval()(x).numpy()
    assert_same(*results)
    assert np.mean(np.abs(results[0] - expected) < 0.03 * np.abs(expected).max()) > 0.97
    assert relative_error(results[0], expected) < 0.03


def test_an_average_that_is_kept_in_a_copy_of_the_model_exports(tmp_path):
    x = paddle.randn([256, 6])
    model = paddle_qat.quantize(mlp(), x, weight_bits=4, activation_bits=4, quant_delay=1)
    kept = copy.deepcopy(model).eval()
    for _ in range(10):
        model(x)
        for own, new in zip(kept.state_dict().values(), model.state_dict().values()):
            own.set_value(0.99 * own + 0.01 * new)
    assert relative_error(kept(x), model.eval()(x)) < 0.01
    assert paddle_qat.export(kept, tmp_path / "m.onnx", [x]).relative_difference < 1e-3


def test_the_mean_of_two_checkpoints_has_the_mean_range():
    model, states = paddle_qat.quantize(paddle.nn.Linear(2, 2)), []
    for end in (2.0, 4.0):
        paddle_qat.calibrate(model, [paddle.to_tensor([[0, end]])], method="minmax")
        states.append(state_of(model))
    load_state_dict(model, {key: (states[0][key] + states[1][key]) / 2 for key in states[0]})
    assert_close(paddle_qat.summary(model).to_dict()["sites"][1]["range"], [0, 3])


def test_an_average_from_zeros_that_was_not_corrected_is_refused():
    model = paddle_qat.quantize(mlp())
    with pytest.raises(ValueError, match=r"scaled by 0\.2.*bias correction"):
        load_state_dict(model, {key: value * 0.2 for key, value in state_of(model).items()})


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
@pytest.mark.parametrize("from_file", [False, True])
def test_a_checkpoint_that_was_cast(dtype, from_file, tmp_path):
    x = paddle.randn([64, 6])
    model, loaded = (paddle_qat.quantize(mlp(), x, quant_delay=1) for _ in range(2))
    model(x)
    state = {key: value.astype(dtype) for key, value in model.state_dict().items()}
    paddle.save(state, str(tmp_path / "state"))
    load_state_dict(loaded, tmp_path / "state" if from_file else state)
    assert relative_error(loaded.eval()(x), model.eval()(x)) < 0.03
