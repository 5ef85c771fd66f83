"""Small models that are written as Paddle's suites write theirs."""

import collections

import numpy as np
import onnx
import onnxruntime
import paddle
from helpers import Net, batch_norm, conv, images
from paddle import nn
from paddle.nn import functional as F
from paddle.static import InputSpec

import paddle_qat

SPEC = [InputSpec([None, 4, 8, 8])]


class Affine(nn.Layer):
    def __init__(self, gain=0.7, shift=0.3, shape=(1,)):
        super().__init__()
        spread = np.linspace(1, 1.5, np.prod(shape)).reshape(shape).astype("float32")
        self.gain, self.shift = (
            self.create_parameter(shape, default_initializer=nn.initializer.Assign(v * spread))
            for v in (gain, shift)
        )

    def forward(self, x):
        return self.gain * x + self.shift


class Gated(nn.Layer):
    """Affines around a hardswish, a squeeze-and-excite gate and a residual."""

    def __init__(self):
        super().__init__()
        self.first, self.before, self.after = conv(), Affine(1.5, 0.2), Affine(0.7, -0.3)
        self.second, self.norm = conv(), batch_norm()
        self.excite, self.last = nn.Conv2D(4, 4, 1), conv()

    def forward(self, x):
        x = self.after(F.hardswish(self.before(self.first(x))))
        y = F.swish(self.norm(self.second(x)))
        y = y * F.hardsigmoid(self.excite(F.adaptive_avg_pool2d(y, 1)))
        return self.last(F.relu(y + F.sigmoid(y)))


def between(function, channels=4, **layers):
    """``function(model, a, b)`` of two convolutions' results, and a third convolution."""
    return Net(
        lambda m, x: m.last(function(m, m.a(x), m.b(x))),
        a=conv(),
        b=conv(groups=2),  # Or their sum would be one convolution.
        last=conv(channels),
        **layers,
    )


def aimed(model, x=None, **options):
    x = images(16) if x is None else x
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.set_value(paddle.randn(parameter.shape) / 4)
    paddle_qat.quantize(model, x[:1], target="onnxruntime", **options)
    return paddle_qat.calibrate(model, [x], method="minmax").eval()


def session_of(path, optimized=None):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.x64quantprecision", "1")
    if optimized:
        options.optimized_model_filepath = str(optimized)
    return onnxruntime.InferenceSession(str(path), options)


def runtime_ops(path):
    session_of(path, path.with_name("optimized.onnx"))
    nodes = onnx.load(path.with_name("optimized.onnx")).graph.node
    return collections.Counter(node.op_type for node in nodes)


def assert_file_is_model(model, path, x=None, spec=SPEC):
    """Nearly all outputs agree to float precision; a borderline rounding may move a few."""
    x = images(16) if x is None else x
    result = paddle_qat.export(model, path, spec)
    session = session_of(path)
    actual = session.run(None, {session.get_inputs()[0].name: x.numpy()})[0]
    expected = model.eval()(x).numpy()
    gaps = np.abs(actual - expected) / np.abs(expected).max()
    assert np.mean(gaps < 1e-4) > 0.95
    assert gaps.max() < 0.15
    return result
