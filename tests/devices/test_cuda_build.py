"""The branches that Paddle's CUDA build takes in Python, forced on the CPU build."""

import contextlib
import copy
import sys
from unittest import mock

import numpy as np
import onnx
import paddle
import pytest
from helpers import Net, assert_close, conv, images, report, train
from paddle import nn
from paddle.nn import functional as F
from versions import after_paddle_3_0

import paddle_qat

pytestmark = after_paddle_3_0("has none of these branches")


class Overlay:
    def __init__(self, module, **names):
        self.module, self.names = module, names

    def __getattr__(self, name):
        return self.names[name] if name in self.names else getattr(self.module, name)


@contextlib.contextmanager
def cuda_build():
    with contextlib.ExitStack() as stack:
        for name in ("paddle.nn.functional.common", "paddle.tensor.stat"):
            with_cuda = Overlay(paddle, is_compiled_with_cuda=lambda: True)
            stack.enter_context(mock.patch.object(sys.modules[name], "paddle", with_cuda))
        yield


def network():
    def forward(self, x):
        x = self.conv(x)
        x = (x / (x.var(1, keepdim=True) + 1) + x.std(1, keepdim=True)).flatten(2)
        return self.head(F.relu(self.block(self.linear(x))).mean(1))

    block = nn.TransformerEncoderLayer(8, 2, 8, 0.0)
    layers = {"conv": conv(), "linear": nn.Linear(64, 8), "head": nn.Linear(8, 3)}
    return Net(forward, block=block, **layers).eval()


def test_the_fixture_reaches_the_fused_ops():
    with cuda_build():
        y = nn.Linear(2, 2)(paddle.ones([1, 2]))
        assert "linear_v2" in y.grad_fn.name().lower().replace("linearv2", "linear_v2")


@pytest.mark.parametrize("target", [None, "onnxruntime", "openvino", "tensorrt", "paddle"])
def test_both_builds_give_the_same_sites_keys_and_file(target, tmp_path):
    on_cpu, x, found = network(), images(), []
    for model, build in ((copy.deepcopy(on_cpu), cuda_build), (on_cpu, contextlib.nullcontext)):
        with build():
            paddle_qat.quantize(model, x, target=target)
            if found:
                paddle_qat.load_state_dict(model, found[0][0])
            else:
                train(paddle_qat.calibrate(model, [x]).train(), x, paddle.arange(4) % 3, 2)
            path = tmp_path / f"{len(found)}{'' if target == 'paddle' else '.onnx'}"
            result = paddle_qat.export(model, path, [x])
        ops = target == "paddle" or [node.op_type for node in onnx.load(path).graph.node]
        sites = [(row["layer"], row["role"]) for row in report(model, "sites")]
        found.append((model.state_dict(), sites, ops, result.integer_layers, model.eval()(x)))
    (state, *forms, y), (other_state, *other_forms, other_y) = found
    assert (list(state), forms) == (list(other_state), other_forms)
    assert_close(y, other_y)


def test_finetune_and_summary():
    model, data = network(), [images(32) + 1 for _ in range(6)]
    with cuda_build():
        paddle_qat.quantize(model, data[0], target="onnxruntime", weight_bits=2)
        result = paddle_qat.finetune(model, data, steps=3)
        assert result.error < 1
        assert paddle_qat.summary(model, data).to_dict()["sites"]


def test_calibration_and_the_check_turn_tf32_off_and_on_again(monkeypatch, tmp_path):
    switch, seen = [True], []
    core = paddle.base.core
    monkeypatch.setattr(core, "get_cudnn_switch", lambda: switch[-1], raising=False)
    monkeypatch.setattr(core, "set_cudnn_switch", switch.append, raising=False)
    model, x = paddle_qat.quantize(nn.Sequential(conv(), nn.ReLU(), conv())), images()
    model[1].register_forward_pre_hook(
        lambda *_: seen.append(switch[-1]) if paddle.in_dynamic_mode() else None
    )
    paddle_qat.export(paddle_qat.calibrate(model, [x]), tmp_path / "m.onnx", [x])
    assert seen and not np.any(seen) and switch[-1]
