"""A user's Paddle quanters and observers in the slots of ``quantize``."""

import numpy as np
import paddle
import paddle_quanters as own
import pytest
from helpers import assert_close, assert_same, mlp, relative_error, report, state_of
from paddle import nn
from paddle.quantization.observers import AbsmaxObserver
from paddle.quantization.quanters import FakeQuanterWithAbsMaxObserver as Average

import paddle_qat
from paddle_qat import PTQ, QAT, QuantConfig


def identity():
    layer = nn.Linear(6, 6, bias_attr=False)
    layer.weight.set_value(paddle.eye(6))
    return nn.Sequential(layer)


@pytest.mark.parametrize(
    "spec",
    [
        own.Step(bits=4),
        own.Step,
        own.StepLayer,
        own.StepLayer(None),
        lambda: own.Step(bits=4),
        Average(0, 5),
    ],
    ids=["factory", "factory class", "class", "instance", "lambda", "stock"],
)
@pytest.mark.parametrize("slot", ["weight", "act"])
@pytest.mark.parametrize("step", ["preprocess", "quantize"])
def test_each_slot_takes_each_spelling(spec, slot, step):
    model = paddle_qat.quantize(mlp(), **{f"{slot}_{step}_layer": spec})
    model(paddle.randn([8, 6])).sum().backward()
    site = model[0].weight_site if slot == "weight" else model[0].input_site
    plugin = site.preprocess if step == "preprocess" else site.quantizer
    if isinstance(spec, Average):
        assert len(np.unique(plugin(paddle.randn([999])))) <= 31
    else:
        assert [p.grad is not None for p in plugin.parameters()] == [True]


def test_a_quanter_gets_the_float_layer_and_does_not_save_it_again():
    model = paddle_qat.quantize(mlp(), weight_quantize_layer=own.PerChannel(bits=3))
    kept = model[0].weight_site.quantizer.quanter.layer
    assert type(kept) is nn.Linear and kept.weight is model[0].weight
    assert [key for key in state_of(model) if key.endswith("weight")] == ["0.weight", "2.weight"]
    rows = [(s["quantizer"], s["bits"]) for s in report(model, "sites") if s["role"] == "weight"]
    assert rows == [("PerChannelLayer", 3)] * 2


@pytest.mark.parametrize(
    "factory, float_sites",
    [
        (own.Step(), 0),
        (own.Step(bits=3), 0),
        (own.Clipped(inner=Average()), 0),  # Its clip lies inside the range that it declares.
        (own.Step(shift=0.3), 1),
        (own.PowerOfTwo(), 1),
    ],
    ids=["step", "3 bits", "clip", "shifted", "uneven"],
)
@pytest.mark.parametrize("role", ["activation", "weight"])
def test_convert_and_the_file_compute_what_the_quanter_did(factory, float_sites, role, tmp_path):
    qat = QAT(QuantConfig(**{"activation": None, "weight": None, role: factory}))
    model = qat.quantize(identity() if role == "activation" else nn.Sequential(nn.Linear(6, 6)))
    for _ in range(3):
        model(paddle.randn([32, 6]))
    model.eval()
    x = paddle.randn([64, 6]) * 3
    assert_close(qat.convert(model)(x), model(x), atol=1e-5)
    result = paddle_qat.export(model, tmp_path / "m.onnx", [x])
    assert len(result.float_sites) == float_sites
    assert result.relative_difference < 1e-4


def test_export_leaves_a_quanter_that_is_still_starting_as_it_was(tmp_path):
    model = paddle_qat.quantize(identity(), act_quantize_layer=own.Step(), weight_bits=None)
    model(paddle.randn([32, 6]))
    quanter = model[0].input_site.quantizer.quanter
    step = quanter.step.item()
    assert not paddle_qat.export(model, tmp_path / "m.onnx", [paddle.randn([8, 6])]).float_sites
    assert (quanter.calls, quanter.step.item()) == (1, step)


@pytest.mark.parametrize("first", [-128, 0])
@pytest.mark.parametrize("low, high", [(0, 4), (-1, 3), (-2, 2), (-3, 1)])
def test_an_observer_whose_scale_is_the_step(first, low, high):
    ptq = PTQ(QuantConfig(own.Asymmetric(first=first), None))
    model, x = ptq.quantize(identity()), paddle.linspace(low, high, 600).reshape([-1, 6])
    model(x)
    step = (high - low) / 255
    zero = round(-low / step)
    expected = (np.round(x.numpy() * 2 / np.float32(step)).clip(-zero, 255 - zero)) * step
    assert np.mean(np.abs(ptq.convert(model)(x * 2).numpy() - expected) > 1e-5) < 0.02


@pytest.mark.parametrize("observer", [own.Largest(), AbsmaxObserver()])
def test_an_observer_in_a_slot_rounds_after_calibrate_and_in_training(observer, tmp_path):
    model, x = identity(), paddle.randn([64, 6])
    paddle_qat.quantize(model, act_quantize_layer=observer, weight_bits=None)
    paddle_qat.calibrate(model, [x / 2, x], method="minmax").eval()
    step = x.abs().max() / 127
    assert_close(model(x * 2), (x * 2 / step).round().clip(-128, 127) * step, atol=1e-5)
    assert not paddle_qat.export(model, tmp_path / "m.onnx", [x]).float_sites
    model.train()
    assert 1e-4 < relative_error(model(x * 4), x * 4) < 0.02


def test_a_checkpoint_from_when_the_quanter_was_the_quantizer_itself():
    models = [paddle_qat.quantize(mlp(), act_quantize_layer=own.StepLayer(None)) for _ in "ab"]
    models[0](paddle.randn([8, 6]))
    state = {k.replace(".quanter.", "."): v for k, v in state_of(models[0]).items()}
    state = {key: value for key, value in state.items() if ".stored." not in key}
    result = paddle_qat.load_state_dict(models[1], state)
    assert result.ignored == result.missing == []
    assert_same(*(model[0].input_site.quantizer.quanter.step for model in models))
