"""Saved Paddle inference models, run by both of Paddle's loaders."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec
from versions import after_paddle_3_0
from vision_families import FAMILIES

from paddle_qat._export.capture import Marker, capture
from paddle_qat._export.paddle.json_format import run_paddle, save_paddle


def assert_round_trip(model, prefix, *shapes):
    captured = capture(model, [InputSpec([None, *shape]) for shape in shapes])
    paths = save_paddle(captured, prefix)
    assert sorted(paths) == sorted(prefix.parent.iterdir())
    model.eval()
    paddle.seed(0)
    loaded = paddle.jit.load(str(prefix))
    # The offsets take a model that branches on its input down both branches.
    for batch, offset in ((1, -2), (3, 2)):
        inputs = [paddle.randn([batch, *shape]) + offset for shape in shapes]
        expected = [y.numpy() for y in paddle.utils.flatten(model(*inputs))]
        from_jit = [y.numpy() for y in paddle.utils.flatten(loaded(*inputs))]
        for outputs in (from_jit, run_paddle(prefix, [x.numpy() for x in inputs])):
            for actual, wanted in zip(outputs, expected):
                tolerance = 1e-4 * np.abs(wanted).max()
                assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
                np.testing.assert_allclose(actual, wanted, atol=tolerance)
    return paths


class IntegerLinear(nn.Linear):
    def __init__(self, size):
        super().__init__(size, size)
        codes = np.random.default_rng(0).integers(-127, 128, (size, size), "int8")
        self.stored = {"codes": paddle.to_tensor(codes), "scale": paddle.rand([size]) / 100}

    def forward(self, x):
        self.last_float_result = x @ self.weight
        return x @ (self.stored["codes"].cast("float32") * self.stored["scale"]) + self.bias


def test_int8_weights_stay_int8_and_dead_ones_are_left_out(tmp_path):
    paths = assert_round_trip(IntegerLinear(256), tmp_path / "new" / "model.v1", [256])
    assert 0.25 < sum(path.stat().st_size for path in paths) / (4 * 256 * 256) < 0.28


class Awkward(nn.Layer):
    def __init__(self):
        super().__init__()
        self.marker = Marker()

    def forward(self, z, unused, a):
        y = self.marker(z) * 2
        y[:, 1] = 5.0
        if a.sum() > 0:
            y = y + a
        return self.marker(y), y, y, z, a + 1, *(a * factor for factor in range(2, 10)), a.argmax(1)


@after_paddle_3_0("cannot load a model without parameters")
def test_inputs_and_outputs_keep_their_order_without_parameters(tmp_path):
    assert_round_trip(Awkward(), tmp_path / "model", [4], [2], [4])


def test_recurrent_layer(tmp_path):
    assert_round_trip(nn.LSTM(4, 3), tmp_path / "model", [5, 4])


@pytest.mark.parametrize("family", ["lenet", "mobilenet_v3", "resnet", "shufflenet_v2"])
def test_vision_model(family, tmp_path):
    factory, size = FAMILIES[family]
    assert_round_trip(factory(), tmp_path / "model", size)


def test_saving_leaves_the_capture_and_the_mode_alone(tmp_path):
    captured = capture(IntegerLinear(4), [InputSpec([None, 4])])
    before = str(captured.program)
    save_paddle(captured, tmp_path / "model")
    assert str(captured.program) == before
    assert paddle.in_dynamic_mode()
    with pytest.raises(RuntimeError, match=r"\['x'\], but 0"):
        run_paddle(tmp_path / "model", [])
