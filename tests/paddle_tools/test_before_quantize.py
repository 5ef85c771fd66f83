"""Paddle's tools that a model has met before ``quantize``."""

import paddle
import pytest
from helpers import assert_same, assert_state, conv, images, relative_error, report, state_of
from paddle import nn

import paddle_qat


def network(compiled=None):
    class Network(nn.Layer):
        def __init__(self):
            super().__init__()
            self.body, self.last = nn.Sequential(conv(), nn.BatchNorm2D(4), nn.ReLU()), conv()

        def forward(self, x):
            return self.last(self.body(x) + x)

        if compiled == "forward":
            forward = paddle.jit.to_static(forward)

    model = Network()
    if compiled in ("", "body", "last"):
        paddle.jit.to_static(getattr(model, compiled, model))
    return model.eval()


@pytest.mark.parametrize("compiled", ["forward", "", "body", "last"])
def test_a_model_that_has_run_under_to_static_gets_the_same_sites(compiled):
    model, plain, x = network(compiled), network(), images()
    expected = model(x)
    for each in (model, plain):
        paddle_qat.calibrate(paddle_qat.quantize(each, x, target="onnxruntime"), [x])
    assert list(model.state_dict()) == list(plain.state_dict())
    assert len(report(model, "sites")) > 4
    assert 1e-4 < relative_error(model(x), expected) < 0.05


@pytest.mark.parametrize(
    "options", [{}, {"target": "onnxruntime", "weight_bits": 4, "quant_delay": 3}]
)
def test_the_high_level_api_loads_a_float_checkpoint_after_quantize(options, tmp_path):
    trained, x, path = network(), images(), str(tmp_path / "float")
    paddle.Model(trained).save(path)
    model = paddle_qat.calibrate(paddle_qat.quantize(network(), x, **options), [x])
    twin = paddle_qat.quantize(network(), x, **options)
    paddle_qat.load_state_dict(twin, model.state_dict())
    paddle_qat.load_state_dict(twin, trained.state_dict())
    paddle.Model(model).load(path)
    assert_same(model.last.weight, trained.last.weight)
    assert_state(model, state_of(twin))


def test_it_still_refuses_a_checkpoint_that_lacks_a_weight(tmp_path):
    paddle.Model(network().body).save(path := str(tmp_path / "float"))
    with pytest.raises(ValueError, match="weight is not found"):
        paddle.Model(paddle_qat.quantize(network(), images())).load(path)
