"""Compare a function in eager Paddle with its ONNX form, and with its saved form loaded again."""

import tempfile

import numpy as np
import onnx
import onnx_ir
import onnxruntime
import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec

from paddle_qat import load_inference_model
from paddle_qat._export.capture import capture
from paddle_qat._export.onnx import convert
from paddle_qat._export.paddle.json_format import save_paddle


class Apply(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def cases(table):
    """Parametrize the argument ``case`` with a dict's values, named by its keys."""
    return pytest.mark.parametrize("case", table.values(), ids=table.keys())


def to_onnx(function, *shapes):
    model = function if isinstance(function, nn.Layer) else Apply(function)
    return onnx_ir.to_proto(convert(capture(model, [InputSpec(shape) for shape in shapes])))


def op_types(model):
    return [node.op_type for node in model.graph.node]


def run_onnx(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {x.name: feed for x, feed in zip(model.graph.input, feeds)})


def assert_same(actual, expected, tolerance=1e-5):
    expected = [tensor.numpy() for tensor in paddle.utils.flatten(expected)]
    for ours, theirs in zip(actual, expected):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def randomize(model):
    """Move zero biases and unit scales off the values that would hide their misuse."""
    rng = np.random.default_rng(0)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.set_value(rng.uniform(0.5, 1.5, parameter.shape).astype("float32"))
    return model


def saved_and_loaded(captured):
    with tempfile.TemporaryDirectory() as folder:
        return load_inference_model(save_paddle(captured, f"{folder}/model")[0])


def check(function, *shapes, tolerance=1e-5):
    """Assert parity on random inputs. A size given as a tuple is dynamic, and takes each value."""
    model = randomize(function if isinstance(function, nn.Layer) else Apply(function))
    model.eval()
    specs = [[None if isinstance(size, tuple) else size for size in shape] for shape in shapes]
    captured = capture(model, [InputSpec(shape) for shape in specs])
    converted, loaded = onnx_ir.to_proto(convert(captured)), saved_and_loaded(captured)
    onnx.checker.check_model(converted, full_check=True)
    rng = np.random.default_rng(0)
    runs = max((len(s) for shape in shapes for s in shape if isinstance(s, tuple)), default=1)
    for run in range(runs):
        sizes = [[s[run] if isinstance(s, tuple) else s for s in shape] for shape in shapes]
        feeds = [np.asarray(2 * rng.standard_normal(shape), "float32") for shape in sizes]
        expected = model(*map(paddle.to_tensor, feeds))
        assert_same(run_onnx(converted, feeds), expected, tolerance)
        again = paddle.utils.flatten(loaded(*feeds))
        assert_same([y.numpy() for y in again], expected, tolerance)
    return converted


BATCH = (2, 3)
IMAGE = [BATCH, 4, (7, 10), (9, 6)]
FIXED_IMAGE = [BATCH, 4, 7, 10]
IMAGE_NHWC = [BATCH, (7, 10), (9, 6), 4]
SEQUENCE = [BATCH, 4, (9, 12)]
VOLUME = [BATCH, 4, (4, 5), (6, 5), (5, 8)]
