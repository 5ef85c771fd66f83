"""Saving works on ordinary models, and under Paddle's switches."""

import os
import subprocess
import sys
import warnings

import numpy as np
import onnxruntime
import paddle
import pytest
from helpers import assert_close, images, mlp, no_warnings
from paddle import nn
from versions import case_after_paddle_3_0

import paddle_qat
from paddle_qat import _kernels
from paddle_qat._export.runners import isolated
from paddle_qat._paddle import autograd
from paddle_qat.slim import QAT


def test_a_predictor_that_crashes_leaves_the_process_and_writes_nothing(tmp_path, monkeypatch):
    (tmp_path / "crash.py").write_text("import os; os.kill(os.getpid(), 9)")
    isolated._stop()
    monkeypatch.setattr(isolated, "_SERVER", tmp_path / "crash.py")
    x = paddle.randn([8, 6])
    model = paddle_qat.calibrate(paddle_qat.quantize(mlp(), x), [x]).eval()
    with pytest.raises(ValueError, match=r"it crashes\).*end the path in .onnx"):
        paddle_qat.export(model, tmp_path / "out" / "m", [x])
    assert not (tmp_path / "out").exists()


def test_a_predictor_that_has_ended_for_being_idle_is_no_crash(tmp_path):
    x, model = paddle.randn([8, 6]), mlp()
    paddle_qat.export(model, tmp_path / "m", [x])
    isolated._servers[os.getpid(), "paddle"].kill()
    with no_warnings():
        assert paddle_qat.export(model, tmp_path / "m", [x]).advice is None


def test_both_formats_are_listed(tmp_path):
    quanter, x = QAT({"window_size": "1e4", "weight_bits": 8.0}), paddle.randn([8, 6])
    model = quanter.quantize(mlp())
    model(x)
    result = quanter.save_quantized_model(model, tmp_path / "m", [x])
    assert [file.name for file in result.files] == ["m.onnx", "m.json", "m.pdiparams"]
    assert result.size == (tmp_path / "m.onnx").stat().st_size
    assert quanter.config["window_size"] == 10000


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    "pool",
    [
        nn.AvgPool2D(3, 2, ceil_mode=True),
        nn.AvgPool2D(3, 3, ceil_mode=True, exclusive=False),
        case_after_paddle_3_0(
            "divides by another count",
            nn.AvgPool2D(5, 4, padding=1, ceil_mode=True, exclusive=False),
        ),
        nn.MaxPool2D(3, 2, ceil_mode=True),
    ],
)
def test_a_window_that_is_larger_than_its_input(pool, size, tmp_path):
    x = images(size=size)
    paddle_qat.export(pool, tmp_path / "m.onnx", [x])
    assert_close(
        onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": x.numpy()})[0], pool(x)
    )


LEGACY = """
import sys, warnings, paddle, paddle_qat
from paddle import nn
model = nn.Sequential(nn.Conv2D(1, 2, 3), nn.BatchNorm2D(2), nn.Hardswish(), nn.Conv2D(2, 2, 1))
x = paddle.randn([4, 1, 8, 8])
paddle_qat.calibrate(paddle_qat.quantize(model, x, target="onnxruntime"), [x])
warnings.simplefilter("error")
for name in ("m.onnx", "m"):
    spec = [paddle.static.InputSpec([None, 1, 8, 8])]
    assert paddle_qat.export(model, f"{sys.argv[1]}/{name}", spec).relative_difference < 0.02
assert not paddle.get_flags("FLAGS_enable_pir_api")["FLAGS_enable_pir_api"]
model.eval()
model(x).sum().backward()
"""


def test_export_under_the_switch_for_paddles_legacy_format(tmp_path):
    environment = os.environ | {"FLAGS_enable_pir_api": "0"}
    subprocess.run([sys.executable, "-c", LEGACY, tmp_path], env=environment, check=True)
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"recipe": "transformer"},
        {"weight_bits": 4, "activation_bits": 4},
    ],
)
@pytest.mark.parametrize("name", ["m", "m.onnx"])
def test_export_passes_on_no_warning_of_paddles(options, name, tmp_path):
    x = paddle.randn([8, 6])
    model = paddle_qat.calibrate(paddle_qat.quantize(mlp(), x, **options), [x])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        paddle_qat.export(model, tmp_path / name, [x])
    assert [str(each.message) for each in caught] == []


def test_a_paddle_with_other_insides_gets_the_same_gradients(monkeypatch):
    def gradients():
        paddle.seed(0)
        model = paddle_qat.quantize(mlp(), weight_bits=4, activation_bits=4)
        model(paddle.randn([8, 6])).square().sum().backward()
        return np.concatenate([p.grad.numpy().ravel() for p in model.parameters()])

    def forget():
        autograd.is_as_assumed.cache_clear()
        _kernels._cpu_backend.cache_clear()

    expected = gradients()
    assert autograd.is_as_assumed()
    # One more frame, as if Paddle's backward had other local variables.
    begin = autograd._Hooks.begin
    monkeypatch.setattr(autograd._Hooks, "begin", lambda self, gradient: begin(self, gradient))
    forget()
    try:
        with pytest.warns(UserWarning, match="differs inside"):
            assert_close(gradients(), expected, atol=1e-4)
    finally:
        forget()
