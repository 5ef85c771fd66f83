"""Files that were once wrong or mislabelled without a word, and what the check runs on."""

import collections
import os
import shlex
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import paddle
import pytest
from helpers import Net, assert_close, batch_norm, conv, images, no_warnings, relative_error
from paddle import nn
from paddle.static import InputSpec
from random_models import WIDTH, Adapted

import paddle_qat
from paddle_qat import export
from paddle_qat._export.check import _is_rounding
from paddle_qat._export.paddle import json_format, onednn
from paddle_qat._export.paddle.json_format import run_paddle

BLOCKS = {"target": "onnxruntime", "recipe": "transformer"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.onnx"


def calibrated(model, x, target="onnxruntime"):
    return paddle_qat.calibrate(paddle_qat.quantize(model, x, target=target), [x]).eval()


def outputs_of(path, x):
    session = onnxruntime.InferenceSession(path)
    values = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    return dict(zip((y.name for y in session.get_outputs()), values))


def test_a_clip_behind_adapters_ships_whatever_the_check_ran_on(path):
    model, x = nn.Sequential(Adapted(lambda y: y.clip(-30, 30))), paddle.randn([64, WIDTH])
    expected = model(x * 40)
    export(calibrated(model, x * 40), path, [x])
    assert relative_error(*outputs_of(path, x * 40).values(), expected) < 0.05


@pytest.mark.filterwarnings("ignore:The adapters")
def test_the_check_runs_the_users_code_of_a_block_with_adapters(path):
    """No probe can find this bend: it needs a fourth row."""
    first = paddle.to_tensor([[1.0], [1.0], [1.0], [-1.0]])
    model = nn.Sequential(Adapted(lambda y: y * first if y.shape[-2] == 4 else y))
    x = paddle.randn([5, 4, WIDTH])
    expected = model(x)
    paddle_qat.quantize(model, x[:, :3], **BLOCKS)
    assert export(model, path, [x]).integer_layers == []
    assert_close(*outputs_of(path, x).values(), expected, atol=1e-4)


Pair = collections.namedtuple("Pair", "scores boxes")


@pytest.mark.parametrize(
    ("pack", "given", "factors"),
    [
        (lambda a, b: {"scores": a, "boxes": b}, None, {"boxes": 2, "scores": 1}),
        (lambda a, b: {"scores": a, "boxes": b}, ["scores", "boxes"], {"scores": 1, "boxes": 2}),
        (lambda a, b: {"scores": a, "boxes": b}, ["boxes", "scores"], {"boxes": 2, "scores": 1}),
        (lambda a, b: {"scores": a, "boxes": b}, ["p", "xywh"], {"p": 1, "xywh": 2}),
        (lambda a, b: {"scores": a, "boxes": b}, ["boxes", "p"], {"boxes": 2, "p": 1}),
        (lambda a, b: (a, {"maps": [b], "aux": None}), None, {"output_0": 1, "maps_0": 2}),
        (lambda a, b: {"x": a, "y": b}, None, {"x_1": 1, "y": 2}),
        (Pair, None, {"scores": 1, "boxes": 2}),
    ],
)
def test_each_name_is_on_its_own_output(pack, given, factors, path):
    x = paddle.randn([2, 3])
    export(Net(lambda m, x: pack(x.exp(), x.exp() * 2)), path, [x], output_names=given)
    found = outputs_of(path, x)
    assert list(found) == list(factors)
    for name, factor in factors.items():
        assert_close(found[name], x.exp() * factor)


def test_inputs_by_keyword_go_to_their_own_arguments(path):
    class Lookup(nn.Layer):
        def forward(self, table, ids):
            return table.gather(ids)

    inputs = {"table": paddle.randn([5, 2]), "ids": paddle.to_tensor([4, 1])}
    spec = [InputSpec([None, 2]), InputSpec([None], "int64")]
    assert export(Lookup(), path, spec, inputs=inputs).checked_on == "the given inputs"


FAULTY_UNDER_ONEDNN = {
    "NHWC": lambda: nn.Sequential(conv(data_format="NHWC"), batch_norm(data_format="NHWC")),
    "NLC": lambda: Net(lambda m, x: m.conv(x[0]), conv=nn.Conv1D(4, 4, 3, data_format="NLC")),
    "nearest": lambda: nn.Sequential(conv(), nn.Upsample(scale_factor=2), conv()),
    "bilinear": lambda: nn.Sequential(conv(), nn.Upsample([9, 7], mode="bilinear"), conv()),
    "leaky_relu": lambda: Net(lambda m, x: nn.functional.leaky_relu(m.conv(x)), conv=conv()),
    "average": lambda: nn.Sequential(conv(), nn.AvgPool2D(3, 2, 1, True, exclusive=False)),
}


@pytest.mark.parametrize("name", FAULTY_UNDER_ONEDNN)
def test_the_default_predictor_is_right(name, tmp_path):
    x = images(size=4)
    model = calibrated(FAULTY_UNDER_ONEDNN[name](), x, None)
    with no_warnings():
        export(model, tmp_path / "m", [x])
    assert relative_error(run_paddle(tmp_path / "m", [x.numpy()])[0], model(x)) < 0.005


@pytest.mark.skipif(not hasattr(paddle.inference.Config, "enable_onednn"), reason="needs oneDNN")
def test_a_fault_that_is_not_known_is_worked_around_too(tmp_path, monkeypatch):
    monkeypatch.setattr(onednn, "_is_faulty", lambda *_: False)
    model, x = nn.Sequential(FAULTY_UNDER_ONEDNN["average"](), batch_norm()).eval(), images(size=4)
    assert "double precision" in export(model, tmp_path / "m", [x]).advice
    assert_close(run_paddle(tmp_path / "m", [x.numpy()])[0], model(x), atol=1e-5)


@pytest.mark.skipif(not hasattr(paddle.inference.Config, "enable_onednn"), reason="needs oneDNN")
def test_a_file_that_the_default_predictor_gets_wrong_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(json_format, "avoid_onednn_faults", lambda *_: None)
    with pytest.raises(ValueError, match=r"wrongly by default.*end the path in .onnx"):
        export(FAULTY_UNDER_ONEDNN["average"](), tmp_path / "m", [images(size=4)])
    assert not list(tmp_path.iterdir())


ON_ARM = """
import sys, numpy, onnxruntime
x = numpy.load(sys.argv[2])
numpy.save(sys.argv[2], onnxruntime.InferenceSession(sys.argv[1]).run(None, {"x": x})[0])
"""


@pytest.mark.skipif("ARM_PYTHON" not in os.environ, reason="set ARM_PYTHON to an aarch64 Python")
@pytest.mark.parametrize("bits", [4, 8])
def test_a_default_session_on_arm_computes_a_language_model(bits, path):
    model = Net(lambda m, x: m.fc(x), fc=nn.Linear(512, 64))
    gains = paddle.to_tensor([100.0] + [1.0] * 511)
    model.fc.weight.set_value(model.fc.weight.detach() / gains[:, None])
    x = paddle.randn([2, 16, 512]) * gains
    export(paddle_qat.quantize(model, x, weight_bits=bits, **BLOCKS).eval(), path, [x])
    np.save(array := path.with_suffix(".npy"), x.numpy())
    subprocess.run([*shlex.split(os.environ["ARM_PYTHON"]), "-c", ON_ARM, path, array], check=True)
    assert relative_error(np.load(array), model(x)) < 1e-3


def test_four_bit_blocks_have_the_zero_points_that_arm_needs(path):
    x = paddle.randn([2, 64])
    export(
        paddle_qat.quantize(nn.Sequential(nn.Linear(64, 8)), x, weight_bits=4, **BLOCKS), path, [x]
    )
    assert [len(n.input) for n in onnx.load(path).graph.node if n.op_type == "MatMulNBits"] == [4]


@pytest.mark.parametrize(
    ("function", "minor"),
    [
        (lambda m, x: paddle.tril(x > 0), 18),
        (lambda m, x: paddle.tril((x * 9).astype("int32")), 18),
        (lambda m, x: (x * 9).astype("int8") + x.astype("int8"), 21),
    ],
)
def test_the_oldest_runtime_knows_the_types_of_kernels(function, minor, path):
    if int(onnxruntime.__version__.split(".")[1]) < minor:
        pytest.skip("this runtime is older")
    assert export(Net(function), path, [InputSpec([4, 4])]).oldest_runtime.endswith(f"1.{minor}")
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    masks = {node.output[0] for node in graph.node if node.op_type == "Trilu"}
    kinds = {x.type.tensor_type.elem_type for x in graph.value_info if x.name in masks}
    assert kinds == ({onnx.TensorProto.INT64} if minor == 18 else set())


def test_a_runtime_that_is_too_old_is_named(path, monkeypatch):
    monkeypatch.setattr(onnxruntime, "__version__", "1.22.1")
    model = paddle_qat.quantize(
        nn.Sequential(nn.Linear(64, 8)), x := paddle.randn([2, 64]), **BLOCKS
    )
    with pytest.raises(ValueError, match=r"1\.23 or later, for 8-bit weights in blocks, but 1\.22"):
        export(model, path, [x])


def test_a_model_that_is_far_from_float_on_the_given_inputs_is_called_so(path):
    x = paddle.rand([64, 32])
    model = calibrated(nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10)), x * 255)
    with no_warnings():
        assert "far from" not in str(export(model, path, [InputSpec([None, 32])], inputs=x * 255))
    with pytest.warns(UserWarning, match="far from float: on the given inputs"):
        assert "far from float" in export(model, path, [InputSpec([None, 32])], inputs=x).advice


@pytest.mark.parametrize(
    ("kind", "multiple", "sizes"),
    [
        (nn.Conv2D, 1, [8, 8]),
        (nn.Conv2D, 32, [32, 32]),
        (nn.Conv3D, 2, [16] * 3),
        (nn.Conv2D, 32, [128, 192]),
    ],
)
def test_the_checks_other_sizes_are_near_those_seen(kind, multiple, sizes, path):
    def forward(m, x):
        y = m.conv(x)
        if paddle.in_dynamic_mode():
            assert not any(size % multiple for size in x.shape[2:])
            taken.add(tuple(x.shape[2:]))
        return y

    taken = set()
    model = calibrated(Net(forward, conv=kind(2, 2, 1)), paddle.randn([2, 2, *sizes]))
    tried = []
    model.register_forward_pre_hook(lambda _, args: tried.append(np.prod(args[0].shape[2:])))
    export(model, path, [InputSpec([None, 2, *[None] * len(sizes)])])
    assert max(tried) <= 2 * np.prod(sizes)
    assert all(len(set(on_axis)) > 1 for on_axis in zip(*taken))


@pytest.mark.parametrize(("window", "side"), [(2, 32), (7, 64)])
def test_without_any_input_the_check_starts_small_but_leaves_room_for_windows(window, side, path):
    model, tried = nn.Sequential(nn.Conv2D(1, 2, 8, 8), nn.AvgPool2D(window, 1)), []
    model.register_forward_pre_hook(lambda _, args: tried.append(np.prod(args[0].shape[2:])))
    export(model, path, [InputSpec([None, 1, None, None])])
    assert side**2 < max(tried) <= 2 * side**2


def test_onnx_runtime_is_loaded_with_its_telemetry_off(tmp_path):
    """A stand-in takes its place, so the real one never runs with it on."""
    (tmp_path / "onnxruntime.py").write_text(
        "import os\nprint(os.environ.get('ORT_DISABLE_TELEMETRY'))\n"
        "def disable_telemetry_events(): print('events off')\n"
    )
    module = os.path.join(*paddle_qat.__path__, "_export", "onnx", "runtime.py")
    environment = {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"}
    script = f"import runpy, sys; sys.path.insert(0, ''); runpy.run_path({module!r})"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    assert output.decode().splitlines() == ["1", "events off"]


def test_a_sure_softmax_gets_the_slack_of_a_few_numbers():
    """All of its error is in one or two values, so the ratio of two errors is largely chance."""
    sure, even = np.eye(1, 1000, dtype="float32"), np.random.randn(1, 1000).astype("float32")
    verdicts = [_is_rounding([y * 1.015], [y], noise=0.005) for y in (sure, even)]
    assert verdicts == [True, False]
