"""Small models and checks that several test files use."""

import warnings
from contextlib import contextmanager
from unittest import mock

import numpy as np
import paddle
from paddle import nn

import paddle_qat
from paddle_qat._calibration import pipeline, ranges


def tensor(values, learns=False):
    return paddle.to_tensor(np.asarray(values, "float32"), stop_gradient=not learns)


def assert_close(actual, expected, atol=1e-6, rtol=1e-5):
    np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), atol=atol, rtol=rtol)


def assert_same(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual), np.asarray(expected))


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, "float64"), np.asarray(expected, "float64")
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def state_of(model):
    return {key: value.numpy().copy() for key, value in model.state_dict().items()}


def assert_state(model, expected):
    actual = state_of(model)
    assert list(actual) == list(expected)
    for key, value in expected.items():
        np.testing.assert_array_equal(actual[key], value, err_msg=key)


def structure_of(model):
    return [
        (name, type(layer), layer.training, sorted(vars(layer)), *hooks_of(layer))
        for name, layer in model.named_sublayers(include_self=True)
    ]


def hooks_of(layer):
    return list(layer._forward_pre_hooks), list(layer._forward_post_hooks)


def report(model, key):
    return paddle_qat.summary(model).to_dict()[key]


def activation_sites(model):
    """Each activation site as "layer:role", with "#n" for a later call."""
    return sorted(
        f"{site['layer']}:{site['role']}" + (f"#{site['call']}" if site["call"] else "")
        for site in report(model, "sites")
        if site["role"] != "weight"
    )


def skipped(model):
    return {row["layer"]: row["reason"] for row in report(model, "skipped")}


@contextmanager
def no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", "When training, we now always")
        yield


class Net(nn.Layer):
    """A model from a function and the layers that it uses."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_sublayer(name, layer)

    def forward(self, x):
        return self.function(self, x)


def conv(channels_in=4, channels_out=4, **options):
    return nn.Conv2D(channels_in, channels_out, 3, padding=1, **options)


def batch_norm(channels=4, kind=nn.BatchNorm2D, **options):
    """A BatchNorm whose parameters and statistics all matter."""
    norm = kind(channels, **options)
    for values, low, high in (
        (norm.weight, 0.5, 2),
        (norm.bias, -1, 1),
        (norm._mean, -1, 1),
        (norm._variance, 0.5, 2),
    ):
        if values is not None:
            values.set_value(np.random.uniform(low, high, channels).astype("float32"))
    return norm


def images(batch=4, channels=4, size=8):
    return paddle.randn([batch, channels, size, size])


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))


def decoder():
    return nn.Sequential(
        nn.Conv2DTranspose(1, 3, 3, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(3 * 17 * 17, 10)
    )


def train(model, x, labels, steps, optimizer=None):
    optimizer = optimizer or paddle.optimizer.Adam(3e-3, parameters=model.parameters())
    losses = []
    for _ in range(steps):
        loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(loss.item())
    return losses


class Spy(nn.Layer):
    """A plug-in that keeps what it is given."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x):
        self.seen.append(x.numpy())
        return x


class Gain(nn.Layer):
    def __init__(self, value=1.0):
        super().__init__()
        self.gain = self.create_parameter([1], default_initializer=nn.initializer.Constant(value))

    def forward(self, x):
        return x * self.gain


def calibrate_plainly(model, batches, **options):
    """Ranges alone: weights are rounded to the nearest level, and nothing is corrected."""
    with (
        mock.patch.object(pipeline, "BiasCorrection"),
        mock.patch.object(pipeline, "refit"),
        mock.patch("paddle_qat._calibration.calibrate._report"),
        mock.patch.object(pipeline, "leave_float", return_value=0.0),
        mock.patch.object(ranges, "choose_gains", return_value={}),
    ):
        return paddle_qat.calibrate(model, batches, **options)
