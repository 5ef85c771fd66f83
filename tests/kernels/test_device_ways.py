"""What a GPU would run, on the CPU: it gives the fused kernel's numbers, and reads nothing back."""

import copy

import numpy as np
import paddle
import pytest
from helpers import assert_close, assert_same, batch_norm, conv, images, state_of, tensor
from paddle import nn

import paddle_qat
from paddle_qat import _kernels
from paddle_qat._paddle import places
from paddle_qat.preprocess import PACT
from paddle_qat.quantizers import IntGrid, MinMax, Quantizer

SETTINGS = {
    "default": {},
    "4 bits": {"weight_bits": 4, "activation_bits": 4},
    "1 bit": {"weight_bits": 1, "activation_bits": 1},
    "PACT": {"act_preprocess_layer": PACT(None)},
    "PACT at 4 bits": {"act_preprocess_layer": PACT(1.0), "activation_bits": 4},
    "paddle": {"recipe": "paddle"},
    "tensorflow": {"recipe": "tensorflow"},
    "transformer": {"recipe": "transformer", "weight_bits": 4},
    "delays": {"quant_delay": 4, "freeze_bn_delay": 5},
}
each_setting = pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
READS = ("numpy", "item", "tolist", "cpu", "__bool__", "__float__", "__int__", "__array__")


def quantized(depth=1, **settings):
    """From a depth of 2 on, it has enough sites for banks."""
    blocks = [(conv(), batch_norm(), nn.ReLU()) for _ in range(depth)]
    layers = *(layer for block in blocks for layer in block), nn.Flatten(), nn.Linear(256, 3)
    return paddle_qat.quantize(nn.Sequential(*layers), images(), **settings)


@each_setting
@pytest.mark.parametrize("depth", [1, 4])
def test_a_step_reads_nothing_back(as_on_a_device, settings, depth, monkeypatch):
    model, x = quantized(depth, **settings), images()

    def steps(count):
        for _ in range(count):
            model.train()(x).sum().backward()
            model.eval()(x)
            model.state_dict()  # As an average of weights does.

    steps(2)
    with monkeypatch.context() as patch:
        for name in (*READS, "set_value"):
            patch.setattr(paddle.Tensor, name, None)
        steps(5)


@each_setting
@pytest.mark.parametrize("on_cpu", [True, False])
def test_plain_ops_train_as_the_fused_kernel_does(settings, on_cpu, monkeypatch):
    batches = [images() * factor for factor in (1, 3, 0, 0.5, 2, 1)]

    def history(model):
        outputs = [model(x) for x in batches]
        sum(y.square().mean() for y in outputs).backward()
        gradients = [p.grad for p in model.parameters() if not p.stop_gradient]
        return [*outputs, *state_of(model).values()], gradients

    model = quantized(**settings)
    twin = copy.deepcopy(model)
    expected = history(model)
    monkeypatch.setattr(_kernels, "_cpu_backend", lambda: _kernels.plain)
    monkeypatch.setattr(places, "is_on_cpu", lambda x: on_cpu)
    actual = history(twin)
    for own, other in zip(actual[0], expected[0]):
        assert_same(own, other)
    for own, other in zip(actual[1], expected[1]):
        assert_close(own, other, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("axis", [None, 0, 1, -1])
@pytest.mark.parametrize("bits", [2, 3, 8, 16])
def test_the_short_way_for_weights_matches_numpy(every_way, axis, bits):
    values = np.random.randn(4, 5, 6).astype("float32")
    values[0], values[:, 0], values[..., 0] = 0, 0, 0
    others = tuple(d for d in range(3) if axis is None or d != axis % 3)
    last = np.float32(2 ** (bits - 1) - 1)
    scale = np.abs(values).max(others, keepdims=True) / last
    values[0, 0, 0], values[0, 0, 1], values[0, 1, 0] = np.inf, np.nan, -np.inf
    with np.errstate(all="ignore"):
        expected = np.where(
            scale > 0, np.rint(np.clip(values / scale, -last, last)) * scale, values
        )
    grid = IntGrid(bits, narrow=True)
    quantizer = Quantizer(grid, MinMax(), axis is not None, axis=axis, gradient="identity")
    assert_same(quantizer(tensor(values)).numpy(), expected)


def test_auto_cast_is_off_in_a_quantizer_and_on_again_after_it(as_on_a_device, monkeypatch):
    core, levels, where = paddle.base.core, set(), paddle._C_ops.where
    settings, x = core._get_amp_attrs(), tensor([1, 2, 3], True)
    site = paddle_qat.quantize(nn.Linear(1, 1), act_preprocess_layer=PACT(2.5)).input_site

    def noting_the_level(*args, **kwargs):
        levels.add(settings._amp_level)
        return where(*args, **kwargs)

    monkeypatch.setattr(paddle._C_ops, "where", noting_the_level)
    monkeypatch.setattr(settings, "_amp_level", core.AmpLevel.O2)  # As auto_cast does on a GPU.
    site(x).backward()
    assert levels == {core.AmpLevel.O0}
    assert settings._amp_level == core.AmpLevel.O2


def test_a_checkpoint_replaces_what_the_host_knows(as_on_a_device):
    model, x = quantized(quant_delay=3, activation_bits=4), images()
    twin, start = copy.deepcopy(model), state_of(model)
    for _ in range(4):
        model(x * 5)
    model.set_state_dict(start)
    for _ in range(4):
        assert_same(model(x).numpy(), twin(x).numpy())
