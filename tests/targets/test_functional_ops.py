"""Functional ops get sites under a target, however they are written and run."""

import copy
import operator
import threading

import numpy as np
import paddle
import pytest
from helpers import (
    Net,
    assert_close,
    assert_same,
    conv,
    images,
    no_warnings,
    relative_error,
    report,
    skipped,
)
from paddle import add as imported_add
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from paddle.nn import functional as F
from target_models import Gated, aimed, assert_file_is_model, between, runtime_ops
from versions import PICKLED, after_paddle_3_0

import paddle_qat
from paddle_qat import Rule


def op_sites(model):
    return {(row["op"], row["role"]): row["bits"] for row in report(model, "sites") if row["op"]}


def add_in_place(a, b):
    a = a.clone()
    a += b
    return a


SPELLINGS = {
    "a + b": ("add", lambda m, a, b: a + b),
    "paddle.add": ("add", lambda m, a, b: paddle.add(a, b)),
    "keywords": ("add", lambda m, a, b: paddle.add(x=a, y=b)),
    "imported": ("add", lambda m, a, b: imported_add(a, b)),
    "method": ("add", lambda m, a, b: a.add(b)),
    "operator": ("add", lambda m, a, b: operator.add(a, b)),
    "+=": ("add", lambda m, a, b: add_in_place(a, b)),
    "add_": ("add", lambda m, a, b: a.clone().add_(b)),
    "add_n": ("add", lambda m, a, b: paddle.add_n([a, b])),
    "sum": ("add", lambda m, a, b: sum([a, b])),
    "a * b": ("multiply", lambda m, a, b: a * b),
    "paddle.multiply": ("multiply", lambda m, a, b: paddle.multiply(a, b)),
    "a.multiply": ("multiply", lambda m, a, b: a.multiply(b)),
    "a @ b": ("matmul", lambda m, a, b: a @ b),
    "paddle.matmul": ("matmul", lambda m, a, b: paddle.matmul(a, b)),
    "a.matmul": ("matmul", lambda m, a, b: a.matmul(b)),
    "F.silu": ("swish", lambda m, a, b: F.silu(a)),
    "F.sigmoid": ("sigmoid", lambda m, a, b: F.sigmoid(a)),
    "a.sigmoid": ("sigmoid", lambda m, a, b: a.sigmoid()),
    "F.hardswish": ("hardswish", lambda m, a, b: F.hardswish(a)),
    "F.hardsigmoid": ("hardsigmoid", lambda m, a, b: F.hardsigmoid(a, 0.2, 0.5)),
    "F.leaky_relu": ("leaky_relu", lambda m, a, b: F.leaky_relu(a, 0.1)),
    "F.avg_pool2d": ("avg_pool", lambda m, a, b: F.avg_pool2d(a, 3, 1, 1)),
    "mean": ("mean", lambda m, a, b: a.mean([2, 3], keepdim=True)),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_stays_on_integers(spelling, tmp_path):
    op, function = SPELLINGS[spelling]
    model = aimed(between(function))
    assert any(name.startswith(op) and role == "output" for name, role in op_sites(model))
    result = assert_file_is_model(model, tmp_path / "m.onnx")
    assert result.conversions == {"the input": 1, "the output": 1}


PATTERNS = {
    "concat": (lambda m, a, b: paddle.concat([F.relu(a), F.hardswish(b)], 1), 8),
    "nested concat": (lambda m, a, b: paddle.concat([paddle.concat([a, b], 1), a * b], 1), 12),
    "nearest": (lambda m, a, b: F.interpolate(F.max_pool2d(a, 2), scale_factor=2) + b, 4),
    "scaled operand": (lambda m, a, b: a * 0.3 + b, 4),
    "negated operand": (lambda m, a, b: a * -2 + b, 4),
    "one minus a gate": (lambda m, a, b: (1 - F.sigmoid(a)) * b, 4),
    "spelled-out hardswish": (lambda m, a, b: a * F.relu6(a + 3) / 6, 4),
    "affine read twice": (lambda m, a, b: (y := F.hardswish(a) * 0.5 + 1) * F.sigmoid(y), 4),
}


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("bits", [8, 4])
def test_patterns_stay_on_integers(pattern, bits, tmp_path):
    model = aimed(between(*PATTERNS[pattern]), activation_bits=bits)
    result = assert_file_is_model(model, tmp_path / "m.onnx")
    assert sum(result.conversions.values()) == 2


@pytest.mark.parametrize(
    "layer", [nn.Hardswish(), nn.Swish(), nn.Sigmoid(), nn.AdaptiveAvgPool2D(1), nn.AvgPool2D(2)]
)
def test_stock_layers_are_looked_into(layer, tmp_path):
    model = aimed(nn.Sequential(conv(), copy.deepcopy(layer), conv()))
    assert not skipped(model)
    assert sum(assert_file_is_model(model, tmp_path / "m.onnx").conversions.values()) == 2


def test_a_hardswish_is_rounded_where_the_runtime_rounds():
    model = aimed(nn.Sequential(conv(), nn.Hardswish(), conv()))
    seen = {}
    model[0].output_site.register_forward_post_hook(lambda _, x, y: seen.update(x=y.numpy()))
    model[1].register_forward_post_hook(lambda _, x, y: seen.update(y=y.numpy()))
    model(images())
    row = next(r for r in report(model, "sites") if r["op"] and r["role"] == "output")
    low, high = row["range"]
    step = (high - low) / 255
    gate = np.rint(np.clip(seen["x"] / 6 + 0.5, 0, 1) * 255) / 255
    expected = np.clip(np.rint(seen["x"] * gate / step) * step, low, high)
    assert np.mean(np.abs(seen["y"] - expected) < 1e-5) > 0.999


def test_no_levels_are_spent_where_a_hardswish_is_zero():
    model = aimed(nn.Sequential(conv(), nn.Hardswish(), conv()), images(16) * 10)
    row = next(r for r in report(model, "sites") if (r["layer"], r["role"]) == ("0", "output"))
    assert -3.4 < row["range"][0] <= -3


def test_the_runtime_has_only_integer_kernels_for_a_gated_block(tmp_path):
    assert_file_is_model(aimed(Gated()), tmp_path / "m.onnx")
    ops = runtime_ops(tmp_path / "m.onnx")
    assert (ops.pop("QuantizeLinear"), ops.pop("DequantizeLinear")) == (1, 1)
    copies = {"Transpose", "Tile", "Shape", "Gather", "Concat"}
    assert {op for op in ops if not op.startswith("QLinear")} <= copies


def test_a_float_op_is_named_with_the_conversions_that_it_forces(tmp_path):
    model = aimed(nn.Sequential(conv(), nn.GELU(), conv()))
    assert "no integer kernel" in skipped(model)["1.gelu_0"]
    result = assert_file_is_model(model, tmp_path / "m.onnx")
    assert result.conversions == {"Gelu in 1": 2, "the input": 1, "the output": 1}
    assert "conversions between integers and float: 4, for Gelu in 1 (2)" in str(result)


def test_a_short_stretch_stays_float_and_says_so():
    model = aimed(between(lambda m, a, b: (F.gelu(b) * F.tanh(b) + F.gelu(a)) + a * F.gelu(b)))
    assert any("cost more than it gains" in reason for reason in skipped(model).values())
    assert not [row for row in report(model, "ops") if row["integer"]]


class OwnWeights(nn.Layer):
    def __init__(self):
        super().__init__()
        self.kernel, self.table = self.create_parameter([6, 4, 3, 3]), self.create_parameter([6, 5])
        self.bias, self.head_bias = self.create_parameter([6]), self.create_parameter([5])

    def forward(self, x):
        x = F.relu(F.conv2d(x, self.kernel, self.bias, padding=1))
        return F.linear(x.mean([2, 3]), self.table, self.head_bias)


def test_products_with_a_layers_own_parameters(tmp_path):
    model = OwnWeights()
    keys = list(model.state_dict())
    with no_warnings():
        aimed(model)
    assert [key for key in model.state_dict() if "_site" not in key] == keys
    assert assert_file_is_model(model, tmp_path / "m.onnx").integer_layers == [
        "conv2d_0",
        "linear_0",
    ]
    cost = paddle_qat.summary(model, [images()]).to_dict()["cost"]
    assert (cost["weights"], cost["average_weight_bits"]) == (6 * 36 + 30, 8)
    assert cost["multiplications"] == 64 * 6 * 36 + 30
    model.train()(images()).sum().backward()
    assert all(np.abs(parameter.grad.numpy()).max() > 0 for parameter in model.parameters())


def test_rules_reach_an_op_by_name_and_through_its_layer():
    def block():
        return nn.Sequential(between(lambda m, a, b: F.hardswish(a) + b))

    by_name = aimed(block(), rules=[Rule("0.hardswish_0", activation_bits=4)])
    assert op_sites(by_name) == {
        ("hardswish_0", "gate"): 8,
        ("hardswish_0", "output"): 4,
        ("add_0", "output"): 8,
    }
    assert op_sites(aimed(block(), rules=[Rule("0", activation_bits=6)]))["add_0", "output"] == 6
    left = aimed(block(), rules=[Rule("*.hardswish_*", skip=True)])
    assert ("hardswish_0", "gate") not in op_sites(left)
    assert "skipped by" in skipped(left)["0.hardswish_0"]
    with pytest.raises(ValueError, match=r"matches no layer.*0\.hardswish_0"):
        aimed(block(), rules=[Rule("0.hardswish_1", skip=True)])


def test_few_activation_bits_are_for_the_operands_of_products():
    def bits(**settings):
        block = paddle.vision.models.resnet.BasicBlock(4, 4)
        model = aimed(nn.Sequential(block, conv()), activation_bits=4, **settings)
        sites = paddle_qat.summary(model).to_dict()["sites"]
        return {site["layer"]: site["bits"] for site in sites if site["role"] == "output"}

    assert bits() == {"0.relu": 4, "0.bn2": 8, "1": 8}
    assert bits(rules=[Rule("0.bn2", activation_bits=5)])["0.bn2"] == 5


def test_summary_names_and_costs_ops():
    model = aimed(between(lambda m, a, b: F.hardswish(a) @ b), rules=[Rule("b", activation_bits=4)])
    summary = paddle_qat.summary(model, [images()])
    data = summary.to_dict()
    assert data["target"] == "onnxruntime"
    assert {row["name"]: row["values"] for row in data["ops"]} == {
        "hardswish_0": 256,
        "matmul_0": 256,
    }
    row = next(row for row in data["cost"]["layers"] if row["part"] == "matmul_0")
    assert (row["multiplications"], row["input_bits"], row["weight_bits"]) == (256 * 8, 8, 4)
    assert "hardswish_0" in {row["layer"] for row in data["sensitivity"]}
    assert "Functional ops (2)" in str(summary)


@pytest.mark.parametrize("twin", [copy.deepcopy, PICKLED])
@pytest.mark.parametrize("build", [Gated, OwnWeights])
def test_a_copy_computes_the_same_and_is_its_own(twin, build):
    model, x = aimed(build()), images()
    expected, other = model(x), twin(model)
    assert_same(other(x), expected)
    for parameter in model.parameters():
        parameter.set_value(parameter * 2)
    assert_same(other(x), expected)


@pytest.mark.parametrize("full_graph", [True, False])
@pytest.mark.parametrize("build", [Gated, OwnWeights])
def test_to_static(full_graph, build):
    model, x = aimed(build()), images()
    compiled = paddle.jit.to_static(copy.deepcopy(model), full_graph=full_graph, backend=None)
    assert np.mean((compiled(x) - model(x)).abs().numpy() < 1e-4) > 0.97
    for each in (model, compiled):
        each.train()(x).square().mean().backward()
    for own, other in zip(model.parameters(), compiled.parameters()):
        if own.grad is not None and np.abs(own.grad.numpy()).max() > 1e-4:
            assert relative_error(other.grad, own.grad) < 0.05


class Checkpointed(nn.Layer):
    def __init__(self):
        super().__init__()
        self.stem, self.block, self.last = conv(), Gated(), conv()
        self.options = None

    def gate(self, x):
        return F.hardswish(x) + x

    def forward(self, x):
        x = self.stem(x)
        for function in (self.gate, self.block):
            x = function(x) if self.options is None else recompute(function, x, **self.options)
        return self.last(F.hardswish(x))


@pytest.mark.parametrize(
    "reentrant", [True, pytest.param(False, marks=after_paddle_3_0("crashes on its BatchNorm"))]
)
def test_recompute(reentrant):
    model, x = aimed(Checkpointed()).train(), images()
    other = copy.deepcopy(model)
    other.options = {"use_reentrant": reentrant, "preserve_rng_state": False}
    for each in (model, other):
        each(x).square().mean().backward()
    for own, again in zip(model.parameters(), other.parameters()):
        if own.grad is not None:
            assert_close(again.grad, own.grad, atol=1e-5, rtol=1e-3)


def test_paddles_names_are_back_after_a_call_even_one_that_fails():
    def names():
        return paddle.matmul, paddle._C_ops.hardswish, paddle.Tensor.__add__, paddle.add

    before, model = names(), aimed(Gated())
    model(images())
    with pytest.raises(ValueError, match="channel"):
        model(images(channels=3))
    assert names() == before


def test_another_thread_and_another_model_compute_in_float():
    x, results = images(), []
    bystander = Net(lambda m, x: F.hardswish(x) + x)

    def function(m, a, b):
        thread = threading.Thread(target=lambda: results.append(F.hardswish(x) + x))
        thread.start()
        thread.join()
        results.append(bystander(x))
        return F.hardswish(a) + b

    aimed(between(function))(x)
    assert len(results) > 3
    for result in results:
        assert_same(result, F.hardswish(x) + x)


def test_an_op_that_only_training_runs_takes_no_other_ops_site():
    def function(m, a, b):
        if m.training:
            m.extra = a + 100 * b
        return a + b

    model, x = aimed(between(function)), images()
    expected = model(x)
    with no_warnings():
        actual = paddle_qat.freeze(model).train()(x)
    assert relative_error(actual, expected) < 0.02
    assert np.abs(model.extra.numpy()).max() > 100


def test_a_head_that_is_written_once_for_training_and_once_for_evaluation():
    class Head(nn.Layer):
        def __init__(self):
            super().__init__()
            self.stem, self.gate, self.last = conv(), conv(), conv()

        def forward_train(self, x):
            self.penalty = (x * 3 + x.sin()).mean()
            return self.last(F.relu(self.gate(F.adaptive_avg_pool2d(x, 1)) * 2) + x)

        def forward_eval(self, x):
            pooled = F.adaptive_avg_pool2d(x, 1)
            return self.last(F.relu(self.gate(pooled) * 2) + x)

        def forward(self, x):
            return (self.forward_train if self.training else self.forward_eval)(self.stem(x))

    model, x = paddle_qat.quantize(Head(), images(), target="onnxruntime"), images()
    with no_warnings():
        trained = model(x)
        assert relative_error(model.eval()(x), trained) < 0.02
    assert not any(row["unseen"] for row in report(model, "sites"))


def test_a_loop_that_runs_another_number_of_times_is_right_and_reported():
    def function(m, a, b):
        for _ in range(a.shape[0]):
            a = a + b
        return a

    model, x = between(function), images(3)
    expected = model(x)
    paddle_qat.quantize(model, images(2), target="onnxruntime")
    with pytest.warns(UserWarning, match="did not run 'add_0', 'add_1' as they did"):
        assert relative_error(model(x), expected) < 0.05


def test_a_branch_that_skips_an_op_is_reported():
    model = aimed(between(lambda m, a, b: a * b if m.training else a + b))
    with pytest.warns(UserWarning, match="did not run 'add_0'"):
        model.train()(images())
