"""Weights are signed wherever that is safe on x86 without VNNI."""

import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import paddle
import pytest
from helpers import relative_error
from paddle import nn
from paddle.static import InputSpec

import paddle_qat
from paddle_qat._export.onnx import saturation

SPEC = [InputSpec([None, 16, 8, 8])]
ON_AVX2 = """
import sys, numpy, onnxruntime
for path in sys.argv[2:]:
    session = onnxruntime.InferenceSession(path)
    feeds = {session.get_inputs()[0].name: numpy.load(sys.argv[1])}
    numpy.save(path + ".npy", session.run(None, feeds)[0])
"""


@pytest.fixture
def model():
    """The first layer has large weights of one sign on inputs that fill their range."""
    layers = nn.Conv2D(16, 16, 1), nn.Conv2D(16, 16, 3, groups=16), nn.ReLU(), nn.Conv2D(16, 8, 3)
    signs = paddle.to_tensor([1.0, -1.0] * 8).reshape([16, 1, 1, 1])
    layers[0].weight.set_value(paddle.uniform([16, 16, 1, 1], min=0.7, max=1) * signs)
    model, x = nn.Sequential(*layers), paddle.uniform([32, 16, 8, 8])
    return paddle_qat.calibrate(paddle_qat.quantize(model, x), [x]).eval()


def types_of(path):
    tensors = (t for t in onnx.load(path).graph.initializer if t.name.endswith(".weight"))
    return [
        onnx.TensorProto.DataType.Name(t.data_type) for t in sorted(tensors, key=lambda t: t.name)
    ]


@pytest.mark.parametrize(
    ("signed", "types"),
    [(None, ["UINT8", "INT8", "INT8"]), (True, ["INT8"] * 3), (False, ["UINT8"] * 3)],
)
def test_only_the_layers_that_saturate_are_unsigned(model, signed, types, tmp_path):
    result = paddle_qat.export(model, tmp_path / "m.onnx", SPEC, signed_weights=signed)
    assert types_of(tmp_path / "m.onnx") == types
    assert ("wrong sums in 0." in str(result)) == (signed is True)


def test_inputs_that_say_nothing_do_not_make_a_layer_look_safe(model, tmp_path):
    paddle_qat.export(model, tmp_path / "m.onnx", [paddle.full([1, 16, 8, 8], -1.0)])
    assert types_of(tmp_path / "m.onnx")[0] == "UINT8"


@pytest.mark.parametrize("adapt_weights", [False, True])
def test_a_target_trains_weights_that_cannot_saturate(adapt_weights, tmp_path):
    model = nn.Sequential(nn.Conv2D(3, 16, 3), nn.Conv2D(16, 8, 1), nn.Flatten(), nn.Linear(288, 4))
    x = paddle.uniform([32, 3, 8, 8])
    exact = model(x)
    paddle_qat.quantize(model, x, target="onnxruntime")
    assert (
        relative_error(paddle_qat.calibrate(model, [x], adapt_weights=adapt_weights)(x), exact)
        < 0.04
    )
    paddle_qat.export(model, tmp_path / "m.onnx", [x])
    assert types_of(tmp_path / "m.onnx") == ["INT8"] * 3
    for tensor in onnx.load(tmp_path / "m.onnx").graph.initializer:
        if tensor.name.endswith(".weight"):
            levels = onnx.numpy_helper.to_array(tensor).astype(int)
            rows = (
                levels.T
                if levels.ndim == 2
                else np.moveaxis(levels, 1, -1).reshape(len(levels), -1)
            )
            assert np.abs(rows[:, :-1:2] + rows[:, 1::2]).max() * 255 < 2**15
            assert np.abs(rows).max() > 63


def test_the_estimate_is_that_of_sums_in_16_bits():
    random = np.random.default_rng(0)
    rows, x = random.integers(-127, 128, (2, 3, 5, 3)), random.integers(0, 256, (50, 6))
    products = rows[None] * x.reshape(50, 2, 1, 1, 3)
    pairs = products.reshape(50, 2, 3, 15)[..., :14].reshape(50, 2, 3, 7, 2).sum(-1)
    lost = (pairs - pairs.clip(-32767, 32767)).sum(-1)
    expected = np.sqrt(np.square(lost).sum() / 50 / (np.square(rows).sum() / 12))
    assert saturation._harm(rows, x, 16) == pytest.approx(expected, rel=1e-4)


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"),
    reason="needs qemu-user on x86",
)
def test_on_a_processor_with_avx2_and_no_vnni(model, tmp_path):
    x, paths = paddle.uniform([4, 16, 8, 8]), [tmp_path / "default.onnx", tmp_path / "signed.onnx"]
    np.save(tmp_path / "x.npy", x.numpy())
    for path, signed in zip(paths, (None, True)):
        paddle_qat.export(model, path, SPEC, signed_weights=signed)
    python = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", ON_AVX2]
    subprocess.run([*python, tmp_path / "x.npy", *paths], check=True, capture_output=True)
    default, signed = (relative_error(np.load(f"{path}.npy"), model(x)) for path in paths)
    assert default < 0.01 < 0.1 < signed
