"""A re-parameterised block trains and ships as one quantized kernel."""

import copy
import pickle

import numpy as np
import onnx
import paddle
import pytest
from helpers import (
    Net,
    assert_close,
    assert_same,
    batch_norm,
    conv,
    images,
    no_warnings,
    relative_error,
    report,
    skipped,
)
from paddle import nn
from target_models import aimed, assert_file_is_model
from versions import IS_PADDLE_3_0

import paddle_qat


class Block(nn.Layer):
    def __init__(self, groups=1, stride=1, has_spare=False, has_identity=True):
        super().__init__()
        self.shape = 4, 4, 3, stride, 1, 1, groups
        self.wide = nn.Sequential(nn.Conv2D(*self.shape, bias_attr=False), batch_norm())
        self.narrow = nn.Sequential(nn.Conv2D(4, 4, 1, stride, groups=groups), batch_norm())
        self.identity = batch_norm() if stride == 1 and has_identity else None
        self.alpha = self.create_parameter([1], default_initializer=nn.initializer.Constant(0.6))
        self.whole = nn.Conv2D(*self.shape) if has_spare else None
        self.act, self.is_merged = nn.ReLU(), False

    def linear_part(self, x):
        y = 0 if self.identity is None else self.identity(x)
        if self.alpha:
            y += self.alpha * self.narrow(x)
        return y + self.wide(x)

    def forward(self, x):
        return self.act(self.whole(x) if self.is_merged else self.linear_part(x))

    def kernel_and_bias(self):
        """From the block's response to impulses, so independent of any formula."""
        probes = np.concatenate([np.zeros((1, 36)), np.eye(36)]).reshape(-1, 4, 3, 3)
        padded = paddle.to_tensor(np.pad(probes, [(0, 0), (0, 0), (1, 1), (1, 1)]), "float32")
        centre = 2 // self.shape[3]
        response = self.eval().linear_part(padded).numpy()[:, :, centre, centre]
        kernel = (response[1:] - response[0]).T.reshape(4, 4, 3, 3)
        return kernel if self.shape[-1] == 1 else kernel.sum(1, keepdims=True), response[0]

    def merge(self, deletes):
        kernel, bias = self.kernel_and_bias()
        self.whole = self.whole or nn.Conv2D(*self.shape)
        self.whole.weight.set_value(np.ascontiguousarray(kernel))
        self.whole.bias.set_value(bias)
        self.is_merged = True
        if deletes:
            del self.wide, self.narrow


def network(**options):
    return nn.Sequential(Block(**options), Block(), conv())


@pytest.mark.parametrize("options", [{}, {"groups": 4}, {"stride": 2}, {"has_identity": False}])
@pytest.mark.parametrize("bits", [8, 4])
def test_it_is_the_model_that_was_merged_first(options, bits, tmp_path):
    x, model = images(16), network(**options).eval()
    merged = copy.deepcopy(model)
    for block in merged[:2]:
        block.merge(deletes=True)
    with no_warnings():
        for each in (model, merged):
            paddle_qat.quantize(each, x, target="onnxruntime", weight_bits=bits)
            paddle_qat.calibrate(each, [x], method="minmax").eval()
    assert relative_error(model(x), merged(x)) < 0.01
    assert "0.merged_0" in skipped(model)["0.wide.0"]
    result = assert_file_is_model(model, tmp_path / "m.onnx")
    assert result.integer_layers == ["0.merged_0", "1.merged_0", "2"]
    assert sum(result.conversions.values()) == 2
    assert [node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node].count("Conv") == 3
    costs = [paddle_qat.summary(each, [x]).to_dict()["cost"]["compute"] for each in (model, merged)]
    assert costs[0] == costs[1]


@pytest.mark.parametrize("bits", [8, 5])
def test_training_has_the_batchs_statistics_and_the_kernels_rounding(bits):
    x, plain = images(16), network()
    model = paddle_qat.quantize(copy.deepcopy(plain), x, target="onnxruntime", weight_bits=bits)
    results = [each(x) for each in (plain, model)]
    for y in results:
        y.square().mean().backward()
    assert 2.0**-bits < relative_error(results[1], results[0]) < 15 * 2.0**-bits
    for key, value in plain.state_dict().items():
        if key.startswith("0.") and key.endswith("_variance"):
            assert_close(model.state_dict()[key], value, rtol=0.01)
        elif key.endswith("0.weight") or (key.endswith("alpha") and bits == 8):
            assert relative_error(model.state_dict()[key].grad, value.grad) < 30 * 2.0**-bits, key
    assert all(p.grad is not None for p in model[0].merged_0.parameters())


@pytest.mark.parametrize(("has_spare", "deletes"), [(False, False), (False, True), (True, False)])
def test_the_models_own_merge_after_training(has_spare, deletes, tmp_path):
    model, x = aimed(network(has_spare=has_spare)), images(16)
    expected = model(x)
    for block in model[:2]:
        block.merge(deletes)
    with no_warnings():
        result = assert_file_is_model(model, tmp_path / "m.onnx")
    assert (len(result.integer_layers), result.float_layers, result.float_sites) == (3, [], {})
    assert relative_error(model(x), expected) < 0.01
    model.train()(x).sum().backward()
    assert model[0].whole.weight.grad.abs().max() > 0


def test_copies_and_checkpoints():
    model, x = aimed(network()), images()
    other = paddle_qat.quantize(network(), x, target="onnxruntime").eval()
    assert other.set_state_dict(model.state_dict()) == ([], [])
    pickled = [] if IS_PADDLE_3_0 else [pickle.loads(pickle.dumps(model))]
    for twin in (other, copy.deepcopy(model), *pickled):
        assert_same(twin(x), model(x))


def test_a_rule_for_a_branch_is_one_for_the_kernel():
    rules = [paddle_qat.Rule("0.narrow", weight_bits=4), paddle_qat.Rule("1.wide", skip=True)]
    sites = report(aimed(network(), rules=rules), "sites")
    assert {row["layer"]: row["bits"] for row in sites if row["weight"]} == {
        "0.merged_0": 4,
        "2": 8,
    }


@pytest.mark.parametrize(
    ("function", "second"),
    [
        (lambda m, x: m.a(x) + m.b(x), lambda: nn.Conv2D(4, 4, 3, padding=2, dilation=2)),
        (lambda m, x: m.a(x) + m.b(x), lambda: conv(groups=2)),
        (lambda m, x: m.a(x) + m.b(x).tanh(), conv),
        (lambda m, x: m.a(x) + m.b(x * x), conv),
        (lambda m, x: ((y := m.a(x)) + m.b(x)) * y, conv),
    ],
)
def test_what_is_no_single_convolution_is_not_merged(function, second, tmp_path):
    model = aimed(nn.Sequential(Net(function, a=conv(), b=second()), conv()))
    assert assert_file_is_model(model, tmp_path / "m.onnx").integer_layers == ["0.a", "0.b", "1"]
