"""Paddle Inference, OpenVINO and TensorRT as targets."""

import importlib.util
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir
import paddle
import pytest
from helpers import (
    Net,
    batch_norm,
    calibrate_plainly,
    conv,
    images,
    no_warnings,
    relative_error,
    report,
    train,
)
from onnx import numpy_helper
from paddle import nn
from paddle.nn import functional as F
from paddle.static import InputSpec
from target_models import SPEC, Gated, session_of

import paddle_qat
from paddle_qat import ImperativeQuantAware
from paddle_qat._export.onnx.tensorrt_rules import broken_rules
from paddle_qat._export.runners import isolated
from paddle_qat.quantizers import IntGrid, MovingAverage, Quantizer
from paddle_qat.slim import QAT


def ready(model, target, x, **options):
    paddle_qat.quantize(model, x, target=target, **options)
    return paddle_qat.calibrate(model, [x], method="minmax").eval()


def paddle_inference(prefix, x, tmp_path):
    files = [f"{prefix}.pdmodel", f"{prefix}.pdiparams"]
    return isolated.run_apart("paddle_on_integers", files, [x.numpy()], str(tmp_path))[0][0]


def depthwise(function, names="abc"):
    """Their sums cannot saturate, so these models give one verdict on every processor."""
    return Net(function, **{name: conv(16, 16, groups=16) for name in names})


def linears(function, *sizes):
    layers = {name: nn.Linear(*size) for name, size in zip("ab", sizes)}
    for layer in layers.values():  # Columns of very different sizes.
        layer.weight.set_value(layer.weight * paddle.linspace(0.1, 3, layer.weight.shape[1]))
    return Net(function, **layers)


def residual(first, last):
    return lambda m, x: m.c(last(m.b(F.relu(m.d(y := first(m.a(x))))) + y))


def same(x):
    return x


PATTERNS = {
    "unsigned residual": lambda: depthwise(residual(F.relu, F.relu), "abcd"),
    "signed residual": lambda: depthwise(residual(same, same), "abcd"),
    "signed into unsigned": lambda: depthwise(residual(same, F.relu), "abcd"),
    "unsigned into signed": lambda: depthwise(residual(F.relu, same), "abcd"),
    "average": lambda: depthwise(lambda m, x: m.b(F.adaptive_avg_pool2d(m.a(x), 1)), "ab"),
    "mixed concat": lambda: depthwise(lambda m, x: m.c(paddle.concat([F.relu(m.a(x)), m.b(x)], 2))),
    "shared operand": lambda: depthwise(
        lambda m, x: m.c(paddle.concat([y := F.relu(m.a(x)), F.relu(m.b(y)) * 9], 2))
    ),
    "split": lambda: depthwise(
        lambda m, x: m.b((y := m.a(x).split(2, 2))[0][:, :, :1, :2]) * y[1][..., :2], "ab"
    ),
    "shift": lambda: depthwise(lambda m, x: m.b(F.hardswish(m.a(x)) * 0.5 - 0.3), "ab"),
    "upsampling": lambda: depthwise(
        lambda m, x: m.b(F.interpolate(F.relu6(m.a(x)), scale_factor=2)), "ab"
    ),
    "rows": lambda: linears(lambda m, x: m.a(x.reshape([-1, 32])), (32, 6)),
    "square tokens": lambda: linears(
        lambda m, x: m.b(F.gelu(m.a(x.flatten(2)))), (64, 64), (64, 5)
    ),
    "planes": lambda: linears(lambda m, x: m.a(x), (8, 5)),
}


@pytest.mark.parametrize("target", ["paddle", "openvino"])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_runtime_computes_the_model_on_integers(pattern, target, tmp_path):
    x = images(16, 16)
    model = ready(PATTERNS[pattern](), target, x)
    path = tmp_path / ("m" if target == "paddle" else "m.onnx")
    with no_warnings():
        result = paddle_qat.export(model, path, [InputSpec([None, 16, 8, 8])], inputs=x)
    if target == "paddle":
        with paddle_qat.disabled(model):
            unquantized = model(x)
        gap = relative_error(paddle_inference(path, x, tmp_path), model(x))
        assert gap < 1.5 * relative_error(unquantized, model(x))
        assert not result.float_layers
    else:
        assert result.relative_difference < 0.01
        assert result.integer_layers


@pytest.mark.parametrize("groups", [1, 16])
def test_paddle_inference_keeps_the_trained_weights_on_any_x86(groups, tmp_path):
    x = images(16, 16)
    model = ready(Net(lambda m, x: m.a(F.relu(x)), a=conv(16, 16, groups=groups)), "paddle", x)
    result = paddle_qat.export(model, tmp_path / "m.pdmodel", [x])
    assert [file.name for file in result.files] == ["m.pdmodel", "m.pdiparams"]
    assert "config.enable_onednn_int8()" in str(result)
    assert b".py" not in result.files[0].read_bytes()

    # Without VNNI, halving takes the one odd level, 127, to 126 or 128.
    weight = model.a.weight_site(model.a.weight)
    step = weight.abs().max([1, 2, 3], keepdim=True) / 127
    moved = paddle.where(weight.abs() > 126.5 * step, weight.sign() * step, 0 * weight)
    rounded = model.a._ports.current.source(F.relu(x))
    by_halving = F.conv2d(rounded, moved, padding=1, groups=groups).numpy()
    gaps = paddle_inference(tmp_path / "m", x, tmp_path) - model(x).numpy()
    assert np.mean(np.min([np.abs(gaps - k * by_halving) for k in (-1, 0, 1)], 0) < 1e-5) > 0.99


def encoder():
    layer = nn.TransformerEncoderLayer(32, 4, 48, activation="gelu")
    return Net(lambda m, x: m.layer(x.reshape([0, -1, 32])), layer=layer)


def segmenter():
    def forward(m, x):
        y = F.interpolate(m.up(F.relu(m.a(x))), paddle.shape(x)[2:], mode="bilinear")
        return F.softmax(m.norm(y.tanh()), 1)[:, 1:]

    return Net(forward, a=conv(), up=nn.Conv2DTranspose(4, 4, 2, 2), norm=batch_norm())


@pytest.mark.filterwarnings("ignore:On this processor")
@pytest.mark.parametrize("target", ["paddle", "openvino", "tensorrt"])
@pytest.mark.parametrize("build", [Gated, encoder, segmenter])
def test_it_trains_resumes_and_exports(build, target, tmp_path):
    x = images(8)
    model = ready(build(), target, x).train()
    model(x).square().mean().backward()
    paddle.optimizer.Adam(1e-3, parameters=model.parameters()).step()
    resumed = paddle_qat.quantize(build(), x, target=target)
    paddle_qat.load_state_dict(resumed, model.state_dict())
    np.testing.assert_array_equal(resumed.eval()(x).numpy(), model.eval()(x).numpy())
    spec = [InputSpec([None, 4, None, None])] if build is segmenter else SPEC
    path = tmp_path / ("m" if target == "paddle" else "m.onnx")
    result = paddle_qat.export(resumed, path, spec, inputs=x)
    assert set(result.float_layers) <= {"up"}
    assert result.relative_difference < 0.1


def pairs_of(path):
    graph = onnx.load(path).graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    return graph, constants, [n for n in graph.node if n.op_type.endswith("uantizeLinear")]


@pytest.mark.parametrize(
    ("build", "bits"),
    [
        (paddle.vision.models.resnet18, 8),
        (lambda: paddle.vision.models.mobilenet_v3_small(scale=0.5), 8),
        (encoder, 8),
        (encoder, 4),
    ],
)
def test_a_file_for_tensorrt_keeps_its_rules(build, bits, tmp_path):
    x, model = images(4, 3, 32), build()
    if build is not encoder:
        paddle_qat.reestimate_batch_norm(model, [x])
    paddle_qat.quantize(model, x, target="tensorrt", weight_bits=bits, activation_bits=bits)
    calibrate_plainly(model, [x], method="minmax")
    result = paddle_qat.export(model, tmp_path / "m.onnx", [x])
    graph, constants, pairs = pairs_of(tmp_path / "m.onnx")
    assert onnx.load(tmp_path / "m.onnx").opset_import[0].version == 17
    for node in pairs:
        scale, zero_point = (constants[name] for name in node.input[1:])
        assert zero_point.dtype == np.int8
        assert not zero_point.any()
        assert (scale > 0).all()
    made = {node.output[0]: node.op_type for node in graph.node}
    for node in graph.node:
        if node.op_type == "Conv":
            assert [made.get(name) for name in node.input[:2]] == ["DequantizeLinear"] * 2
            assert all(constants[name].dtype == np.float32 for name in node.input[2:])
    assert not result.float_layers
    assert "not in TensorRT" in result.advice


def test_a_residual_is_quantized_and_the_convolution_beside_it_is_not(tmp_path):
    x = images(4, 16)
    model = ready(PATTERNS["unsigned residual"](), "tensorrt", x)
    paddle_qat.export(model, tmp_path / "m.onnx", [x])
    graph = pairs_of(tmp_path / "m.onnx")[0]
    made = {node.output[0]: node.op_type for node in graph.node}
    (add,) = (node for node in graph.node if node.op_type == "Add")
    assert [made[name] for name in add.input] == ["Conv", "DequantizeLinear"]
    actual = session_of(tmp_path / "m.onnx").run(None, {"x": x.numpy()})[0]
    assert relative_error(actual, model(x)) < 0.02


def test_the_rules_refuse_a_file_for_onnx_runtime(tmp_path):
    x = images(4)
    model = ready(nn.Sequential(conv(), conv()), "onnxruntime", x, activation_bits=4)
    paddle_qat.export(model, tmp_path / "m.onnx", [x])
    assert {rule for _, rule in broken_rules(onnx_ir.load(tmp_path / "m.onnx"))} == {
        "its integers must be int8",
        "only DequantizeLinear may read quantized integers",
    }


@pytest.mark.parametrize(
    ("target", "path", "function", "message"),
    [
        ("tensorrt", "m.onnx", lambda y: F.max_pool2d(y, 2, return_mask=True), "MaxPool.*indices"),
        ("paddle", "m", lambda y: paddle.atan2(y, y + 1), r"atan2.*target='onnxruntime'"),
        ("paddle", "m.onnx", same, "target='paddle', which cannot run ONNX"),
        ("openvino", "m", same, "target='openvino'.*names a Paddle model"),
        ("tensorrt", "m.engine", same, "target='tensorrt'.*End the path in .onnx"),
    ],
)
def test_what_a_target_cannot_run_is_named(target, path, function, message, tmp_path):
    x = images()
    model = ready(Net(lambda m, x: function(m.a(x)), a=conv()), target, x)
    with pytest.raises(ValueError, match=f"(?s){message}"):
        paddle_qat.export(model, tmp_path / path, [x])
    assert not list(tmp_path.iterdir())


ASYMMETRIC = Quantizer(IntGrid(8, symmetric=False), MovingAverage())


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("paddle", {"weight_bits": 4}, "4 bits.*weight_bits of 8"),
        ("tensorrt", {"act_quantize_layer": ASYMMETRIC}, "no zero points"),
        ("tensorrt", {"recipe": "tensorflow"}, "cannot run recipe"),
    ],
)
def test_settings_that_a_target_lacks_are_refused(target, options, message):
    with pytest.raises(ValueError, match=message):
        paddle_qat.quantize(nn.Sequential(conv()), images(), target=target, **options)


def test_a_missing_runtime_names_its_extra(tmp_path, monkeypatch):
    x, find_spec = images(), importlib.util.find_spec
    model = ready(nn.Sequential(conv()), "openvino", x)
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n: None if n == "openvino" else find_spec(n)
    )
    with pytest.raises(ImportError, match=r"paddle-qat\[openvino\]"):
        paddle_qat.export(model, tmp_path / "m.onnx", [x])


@pytest.mark.parametrize(("target", "name"), [("paddle", "m"), ("openvino", "m.onnx")])
def test_a_runtime_that_crashes_leaves_the_process_and_no_file(target, name, tmp_path, monkeypatch):
    x = images()
    model = ready(nn.Sequential(conv()), target, x)
    (tmp_path / "crash.py").write_text("import os; os.kill(os.getpid(), 9)")
    isolated._stop()
    monkeypatch.setattr(isolated, "_SERVER", tmp_path / "crash.py")
    with pytest.raises(ValueError, match=r"cannot run this model \(it crashes\)"):
        paddle_qat.export(model, tmp_path / "out" / name, [x])
    assert not (tmp_path / "out").exists()


def test_openvino_is_never_given_its_telemetry(tmp_path):
    x = images()
    paddle_qat.export(ready(nn.Sequential(conv()), "openvino", x), tmp_path / "m.onnx", [x])
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('it was imported')")
    code = (
        "import runpy, sys, numpy; run = runpy.run_path(sys.argv[1])['openvino'];"
        "run('m.onnx', {'input': numpy.zeros([4, 4, 8, 8], 'f4')})"
    )
    subprocess.run([sys.executable, "-c", code, isolated._SERVER], cwd=tmp_path, check=True)
    assert "openvino" not in sys.modules


@pytest.mark.parametrize("pact", [False, True])
def test_the_built_ins_way_of_saving_gives_both_forms_of_one_model(pact, tmp_path):
    quanter = QAT({"activation_preprocess_type": "PACT"}) if pact else ImperativeQuantAware()
    body = depthwise(residual(F.relu, F.relu), "abcd")
    x, head = images(16, 16), nn.Linear(16, 16)
    model = quanter.quantize(nn.Sequential(body, nn.MaxPool2D(8), nn.Flatten(), head))
    train(model, x, paddle.zeros([16], "int64"), 20)
    result = quanter.save_quantized_model(model.eval(), tmp_path / "m", [x])
    assert {"m.json", "m.pdiparams", "m.pdmodel"} <= {file.name for file in result.files}
    assert "enable_onednn_int8" in result.advice
    assert relative_error(paddle.jit.load(str(tmp_path / "m"))(x), model(x)) < 0.005
    assert relative_error(paddle_inference(tmp_path / "m", x, tmp_path), model(x)) < 0.03
    levels = np.rint(
        head.weight.numpy() / np.abs(head.weight.numpy()).max(0 if pact else None) * 127
    )
    assert (tmp_path / "m.pdiparams").read_bytes().count(
        levels.T.astype("int8").tobytes()[:16]
    ) == 1

    paddle_qat.export(model, tmp_path / "m", [x])
    assert not (tmp_path / "m.pdmodel").exists()


def test_a_suite_that_aims_at_paddle_gets_only_its_form(tmp_path):
    quanter, x = QAT({"target": "paddle", "input_shapes": [[1, 16, 8, 8]]}), images(4, 16)
    model = quanter.quantize(PATTERNS["average"]())
    model(x)
    result = quanter.save_quantized_model(model, tmp_path / "m", [x])
    assert [file.name for file in result.files] == ["m.pdmodel", "m.pdiparams"]
    assert report(model, "target") == "paddle"
