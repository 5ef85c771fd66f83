"""Graphs that a runtime gets wrong unless they are written with care, and files that must stay."""

import os
import signal
import subprocess
import sys

import numpy as np
import paddle
import pytest
from helpers import Net, conv, relative_error
from paddle import nn
from paddle.nn import functional as F
from paddle.static import InputSpec
from runtimes import run_file

import paddle_qat
from paddle_qat._export.paddle.legacy_format import LegacyFormat


def shuffle(x):
    height, width = paddle.shape(x)[2], paddle.shape(x)[3]
    groups = F.relu(x).reshape([0, 2, 2, height, width]).transpose([0, 2, 1, 3, 4])
    return groups.reshape([0, 4, height, width])


BETWEEN = {
    "ceil pool": lambda x: F.avg_pool2d(F.relu(x), 2, 2, ceil_mode=True, exclusive=False),
    "dropout": lambda x: F.dropout(F.relu(x), 0.4, training=False, mode="downscale_in_infer"),
    "two gates": lambda x: F.sigmoid(F.hardsigmoid(x)),
    "averages": lambda x: F.avg_pool2d(2 - F.avg_pool2d(x, 2), 3, 1, 1, exclusive=False),
    "shuffle": shuffle,
}


def shipped(model, batches, spec, target, folder):
    paddle_qat.calibrate(paddle_qat.quantize(model.eval(), batches[0], target=target), batches)
    path = folder / ("m" if target == "paddle" else "m.onnx")
    paddle_qat.export(model, path, [InputSpec(spec, name="x")])
    return lambda x: run_file(target, path, [x])


@pytest.mark.parametrize("target", ["onnxruntime", "openvino", "paddle"])
@pytest.mark.parametrize("name", BETWEEN)
def test_the_runtime_computes_the_model_at_an_odd_size(name, target, tmp_path):
    between = BETWEEN[name]

    def forward(self, x):
        return self.b(between(self.a(x)))

    model = Net(forward, a=conv(), b=conv())
    run = shipped(model, [paddle.randn([8, 4, 12, 12])], [None, 4, None, None], target, tmp_path)
    x = paddle.randn([2, 4, 13, 9])
    assert relative_error(run(x), model(x)) < 0.02


def test_channels_last_for_paddle(tmp_path):
    last = {"data_format": "NHWC"}
    model = nn.Sequential(conv(**last), nn.ReLU(), nn.MaxPool2D(2, **last), conv(**last))
    x = paddle.randn([4, 8, 8, 4])
    assert (
        relative_error(shipped(model, [x], [None, 8, 8, 4], "paddle", tmp_path)(x), model(x)) < 0.02
    )


@pytest.mark.parametrize(
    "front",
    [
        lambda: paddle.audio.features.LogMelSpectrogram(8000, 64, 32, n_mels=8),
        lambda: Net(
            lambda _, x: paddle.fft.rfft(x.reshape([0, 32, 14])).abs().transpose([0, 2, 1])
        ),
    ],
    ids=["log_mel", "rfft"],
)
def test_a_spectral_front_end_exports(front, tmp_path):
    model = nn.Sequential(front(), nn.Conv1D(8, 8, 3), nn.ReLU(), nn.Conv1D(8, 2, 1))
    x = paddle.randn([4, 448])
    assert (
        relative_error(shipped(model, [x], [None, 448], "onnxruntime", tmp_path)(x), model(x))
        < 0.02
    )


def test_a_users_own_json_beside_a_paddle_model_stays(tmp_path):
    (tmp_path / "m.json").write_text('["ant", "bee"]')
    shipped(
        nn.Sequential(conv()), [paddle.randn([2, 4, 8, 8])], [None, 4, 8, 8], "paddle", tmp_path
    )
    assert (tmp_path / "m.json").read_text() == '["ant", "bee"]'


@pytest.mark.skipif(os.name != "posix", reason="Windows has no SIGTERM to catch")
def test_a_terminated_export_leaves_nothing(tmp_path):
    program = """
import os, signal, sys, paddle, paddle_qat
from paddle_qat._export.check import Checker
Checker.compare = lambda *args: os.kill(os.getpid(), signal.SIGTERM)
paddle_qat.export(paddle.nn.Linear(2, 2), sys.argv[1], [paddle.ones([1, 2])])
"""
    run = subprocess.run([sys.executable, "-c", program, tmp_path / "m.onnx"], capture_output=True)
    assert run.returncode in (-signal.SIGTERM, 128 + signal.SIGTERM)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("target", ["onnxruntime", "paddle"])
def test_a_folder_with_a_chinese_name_gets_files_with_the_usual_rights(target, tmp_path):
    (folder := tmp_path / "模型").mkdir()
    shipped(nn.Sequential(conv()), [paddle.randn([2, 4, 8, 8])], [None, 4, 8, 8], target, folder)
    (folder / "mine").touch()
    assert len(np.unique([file.stat().st_mode for file in folder.iterdir()])) == 1


def test_a_build_without_onednn_checks_in_float_and_says_so(monkeypatch, tmp_path):
    for name in ("enable_onednn_int8", "enable_mkldnn_int8"):
        monkeypatch.delattr(paddle.inference.Config, name, raising=False)
    model, x = nn.Sequential(conv(), nn.ReLU(), conv()).eval(), paddle.randn([2, 4, 8, 8])
    paddle_qat.calibrate(paddle_qat.quantize(model, x, target="paddle"), [x])
    result = paddle_qat.export(model, tmp_path / "m", [x])
    assert "no oneDNN" in result.advice
    assert (result.integer_layers, result.speed) == (["0", "2"], None)
    assert relative_error(run_file("paddle", tmp_path / "m", [x]), model(x)) < 0.02


def test_the_check_can_follow_a_tensor_that_paddles_file_does_not_need(monkeypatch, tmp_path):
    run = LegacyFormat.run  # A small difference makes the check go site by site.
    monkeypatch.setattr(LegacyFormat, "run", lambda *args: [y * 1.002 for y in run(*args)])
    model = nn.Sequential(nn.Linear(8, 8), nn.Swish(), nn.Linear(8, 8)).eval()
    x = paddle.randn([2, 5, 8])
    paddle_qat.calibrate(paddle_qat.quantize(model, x, target="paddle"), [x])
    assert paddle_qat.export(model, tmp_path / "m", [x]).integer_layers == ["0", "2"]
