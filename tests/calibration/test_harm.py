"""The sum of the sites' harms predicts the squared distance from float."""

import paddle
import pytest
from helpers import batch_norm, conv
from paddle import nn

import paddle_qat
from paddle_qat._calibration.distance import FloatDistance
from paddle_qat._calibration.harm import harm_by_site
from paddle_qat._calibration.sample import Sample


def with_layer_norms():
    """Paddle's own backward would take their scales for 1."""
    layers = [layer for _ in range(3) for layer in (nn.Linear(16, 16), nn.LayerNorm(16))]
    for norm in layers[1::2]:
        norm.weight.set_value(0.02 + 0.1 * paddle.rand([16]))
    return nn.Sequential(*layers), [64, 16]


def with_a_saturated_silu():
    first = nn.Linear(16, 32)
    first.bias.set_value(paddle.to_tensor([-200.0] + [0.0] * 31))
    return nn.Sequential(first, nn.Silu(), nn.Linear(32, 16)), [64, 16]


def convolutions():
    layers = conv(4, 16), batch_norm(16), nn.Hardswish(), conv(16, 16), nn.ReLU(), conv(16, 8)
    return nn.Sequential(*layers), [8, 4, 8, 8]


@pytest.mark.parametrize("target", [None, "onnxruntime"])
@pytest.mark.parametrize("build", [with_layer_norms, with_a_saturated_silu, convolutions])
def test_harms_add_up_to_the_squared_distance(build, target):
    model, shape = build()
    batches = [paddle.randn(shape) for _ in range(10)]
    paddle_qat.quantize(model.eval(), batches[0], target=target)
    paddle_qat.calibrate(model, batches, method="minmax")
    pieces = Sample(model, batches).pieces
    distance = FloatDistance(model, pieces)
    harms = harm_by_site(model, pieces, distance)
    assert sum(harms.values()) == pytest.approx(distance.measure() ** 2, rel=0.3)
