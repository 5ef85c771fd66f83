"""Quantized models in both formats, run by the real runtimes beside the Paddle model."""

import copy
import os
import sys

import numpy as np
import onnx
import onnxruntime
import paddle
import pytest
from helpers import (
    Net,
    assert_close,
    assert_same,
    assert_state,
    batch_norm,
    conv,
    images,
    mlp,
    relative_error,
    state_of,
    structure_of,
    train,
)
from paddle import nn
from paddle.static import InputSpec
from test_folding import PAIRS, pair
from test_placement import PATTERNS, build
from vision_families import FAMILIES

import paddle_qat
from paddle_qat import ImperativeQuantAware
from paddle_qat._export import check, integers
from paddle_qat._export.onnx import files as onnx_files
from paddle_qat._export.paddle.json_format import run_paddle
from paddle_qat.preprocess import PACT
from paddle_qat.quantizers import IntGrid, MinMax, MovingAverage, Quantizer

IMAGES = [InputSpec([None, 4, None, None])]
FIXED = [InputSpec([None, 4, 8, 8])]


@pytest.fixture(params=["model.onnx", "model"])
def path(request, tmp_path):
    return tmp_path / request.param


@pytest.fixture
def onnx_path(tmp_path):
    return tmp_path / "model.onnx"


def program_of(path):
    return (path if path.suffix else path.with_suffix(".json")).read_bytes()


def run_file(path, *feeds):
    feeds = [np.asarray(feed) for feed in feeds]
    if path.suffix != ".onnx":
        return run_paddle(path, feeds)[0]
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # As with VNNI.
    session = onnxruntime.InferenceSession(str(path), options)
    return session.run(None, {i.name: x for i, x in zip(session.get_inputs(), feeds)})[0]


def with_biases(model):
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.set_value(paddle.randn(parameter.shape) / 4)
    return model


def small_cnn():
    block = paddle.vision.models.resnet.BasicBlock(4, 4)
    layers = conv(), batch_norm(), nn.ReLU6(), nn.MaxPool2D(2), block, nn.AdaptiveAvgPool2D(1)
    return with_biases(nn.Sequential(*layers, nn.Flatten(), nn.Linear(4, 16)))


def calibrated(model, x, traced=True, **settings):
    paddle_qat.quantize(model, x if traced else None, **settings)
    return paddle_qat.calibrate(model, [x])


def assert_ships(model, path, x, spec=FIXED, **options):
    """Most outputs agree to float precision; a borderline rounding may move a few."""
    result = paddle_qat.export(model, path, spec, **options)
    expected = paddle.utils.flatten(model.eval()(x))[0].numpy()
    gaps = np.abs(run_file(path, x) - expected) / np.abs(expected).max()
    assert np.mean(gaps < 1e-4) > 0.85
    assert gaps.max() < 0.3
    return result


def weight_types(path):
    tensors = onnx.load(path).graph.initializer
    return {
        onnx.TensorProto.DataType.Name(t.data_type)
        for t in tensors
        if t.name.endswith("weight") or (len(t.dims) > 1 and "weight" in t.name)
    }


@pytest.mark.parametrize("recipe", ["default", "paddle", "tensorflow"])
@pytest.mark.parametrize(("weight_bits", "activation_bits"), [(8, 8), (4, 4), (2, 3), (1, 8)])
def test_the_file_is_the_model(path, recipe, weight_bits, activation_bits):
    x = images(32)
    settings = {"weight_bits": weight_bits, "activation_bits": activation_bits}
    result = assert_ships(calibrated(small_cnn(), x, recipe=recipe, **settings), path, x, IMAGES)
    assert result.size == sum(file.stat().st_size for file in path.parent.iterdir())
    if path.suffix and weight_bits > 1:
        assert (result.integer_layers, result.float_layers) == (
            ["0", "4.conv1", "4.conv2", "7"],
            [],
        )


@pytest.mark.parametrize(
    "settings",
    [
        {"traced": False, "weight_bits": 3, "activation_bits": 3},
        {"weight_bits": 16, "activation_bits": None},
        {"weight_bits": 12, "activation_bits": 10},
        {"weight_bits": None},
        {"weight_bits": 1, "activation_bits": 1},
        {"act_quantize_layer": Quantizer(IntGrid(5), MinMax())},
        {"act_quantize_layer": Quantizer(IntGrid(5), MovingAverage(), per_channel=True)},
        {"weight_quantize_layer": Quantizer(IntGrid(8, False), MinMax(), per_channel=True)},
        {"act_preprocess_layer": PACT(0.7), "weight_preprocess_layer": PACT(0.2)},
        {"act_preprocess_layer": PACT(0.7, two_sided=False), "activation_bits": 4},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_other_settings(path, settings):
    x = images(32)
    assert_ships(calibrated(small_cnn(), x, **settings), path, x)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_every_pattern_ships(onnx_path, pattern):
    x = images()
    model = calibrated(
        with_biases(build(PATTERNS[pattern][0])), x, weight_bits=4, activation_bits=4
    )
    result = assert_ships(model, onnx_path, x)
    # A convolution whose result is the model's, or goes to a float op, returns float.
    assert set(result.float_layers) <= {"head", "wide"} or pattern in (
        "siblings share a site",
        "outputs stay float",
    )


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("recipe", ["default", "paddle"])
def test_folds_ship_without_their_norm(path, name, recipe):
    x = images()
    assert_ships(calibrated(pair(name), x, recipe=recipe, activation_bits=3), path, x)
    assert b"BatchNormalization" not in program_of(path)
    assert b"1.batch_norm" not in program_of(path)


def test_a_consumer_that_the_trace_missed_still_gets_its_values(path):
    def hidden_use(m, x):
        y = m.a(x)
        return m.bn(y) + y.detach()

    x = images()
    assert_ships(calibrated(Net(hidden_use, a=conv(), bn=batch_norm()), x), path, x)


@pytest.mark.parametrize("gamma", [0, 1e-12, -1e-30])
def test_a_switched_off_channel_keeps_its_bias(onnx_path, gamma):
    model, x = small_cnn(), images(32)
    with paddle.no_grad():
        model[1].weight[0], model[1].bias[0] = gamma, 2.5
    assert "0" in assert_ships(calibrated(model, x), onnx_path, x).integer_layers


@pytest.mark.parametrize(
    ("bits", "signed", "stored", "size"),
    [
        (8, False, "UINT8", 0.27),
        (8, True, "INT8", 0.27),
        (7, False, "INT8", 0.27),
        (4, False, "UINT8", 0.14),
    ],
)
def test_weight_storage(onnx_path, bits, signed, stored, size):
    x = paddle.randn([8, 1025])
    model = calibrated(nn.Linear(1025, 255), x, weight_bits=bits)
    result = assert_ships(model, onnx_path, x, [InputSpec([None, 1025])], signed_weights=signed)
    assert weight_types(onnx_path) == {stored}
    assert result.size / result.float_size < size
    assert result.integer_layers == [""]


@pytest.mark.parametrize("recipe", ["default", "tensorflow"])
@pytest.mark.parametrize("bits", [6, 7, 8])
def test_without_signed_weights_no_sum_can_saturate(onnx_path, recipe, bits):
    model = calibrated(small_cnn(), images(), recipe=recipe, weight_bits=bits)
    paddle_qat.export(model, onnx_path, FIXED, signed_weights=False)
    for tensor in onnx.load(onnx_path).graph.initializer:
        if tensor.data_type == onnx.TensorProto.INT8:
            assert 2 * 255 * np.abs(onnx.numpy_helper.to_array(tensor).astype(int)).max() < 2**15


@pytest.mark.parametrize(
    ("opset", "written", "oldest"), [(None, 20, "1.17"), (21, 21, "1.21"), (17, 17, "1.15")]
)
def test_the_file_takes_the_opset_that_older_runtimes_have_kernels_for(
    onnx_path, opset, written, oldest
):
    x = paddle.randn([4, 8])
    model = calibrated(nn.Linear(8, 8, bias_attr=False), x)
    result = paddle_qat.export(model, onnx_path, [x], opset=opset)
    assert onnx.load(onnx_path).opset_import[0].version == written
    assert result.oldest_runtime == f"ONNX Runtime {oldest}"


def test_weights_that_protobuf_cannot_hold_go_beside_the_file(onnx_path, monkeypatch):
    monkeypatch.setattr(onnx_files, "_MOST_BYTES_INSIDE", 2000)
    model = calibrated(nn.Sequential(conv(4, 64), nn.ReLU(), conv(64, 64)), images())
    result = assert_ships(model, onnx_path, images())
    assert [file.name for file in result.files] == ["model.onnx", "model.onnx.data"]
    assert sorted(onnx_path.parent.iterdir()) == result.files
    assert onnx_path.stat().st_size < 64 * 64 * 9 < result.size
    assert result.integer_layers == ["0"]


@pytest.mark.parametrize(("recipe", "count"), [("transformer", 2), ("default", 1)])
def test_a_language_models_weights_go_beside_it_sooner(onnx_path, monkeypatch, recipe, count):
    monkeypatch.setattr(onnx_files, "_MOST_FRUGAL_BYTES", 2000)
    x = paddle.randn([8, 128])
    model = calibrated(nn.Sequential(nn.Linear(128, 64)), x, recipe=recipe, target="onnxruntime")
    assert len(paddle_qat.export(model, onnx_path, [x]).files) == count
    assert relative_error(run_file(onnx_path, x), model.eval()(x)) < 2e-3


@pytest.mark.parametrize("shape", [[8, 64], [8, 5, 64]])
@pytest.mark.parametrize("weight_bits", [4, 8])
def test_the_runtime_keeps_all_16_bits_of_a_linears_input(onnx_path, shape, weight_bits):
    x = paddle.randn(shape)
    model = with_biases(nn.Sequential(nn.Linear(64, 32)))
    calibrated(model, x, activation_bits=16, weight_bits=weight_bits)
    paddle_qat.export(model, onnx_path, [x])
    assert relative_error(run_file(onnx_path, x), model.eval()(x)) < 1e-4


def test_linears_run_on_integers_without_example_inputs(onnx_path):
    x = paddle.randn([32, 6])
    model = calibrated(with_biases(mlp()), x, traced=False, weight_bits=3, activation_bits=3)
    assert assert_ships(model, onnx_path, x, [InputSpec([None, 6])]).integer_layers == ["0", "2"]


def test_convolutions_without_example_inputs_get_advice(onnx_path):
    model = calibrated(small_cnn(), images(), traced=False)
    assert "example_inputs" in str(paddle_qat.export(model, onnx_path, FIXED))


@pytest.mark.parametrize("shape", [[2, 5, 16], [None, 5, 16], [None, None, 16]])
def test_a_linear_on_tokens_runs_on_integers_whichever_sizes_are_open(onnx_path, shape):
    model, x = nn.Sequential(nn.Linear(16, 8), nn.GELU(), nn.Linear(8, 8)), paddle.randn([2, 5, 16])
    result = assert_ships(calibrated(with_biases(model), x), onnx_path, x, [InputSpec(shape)])
    assert result.integer_layers == ["0", "2"]


def test_a_transformer_with_a_mask_and_dynamic_length(path):
    model = with_biases(nn.TransformerEncoderLayer(16, 2, 32))
    x, mask = paddle.randn([2, 5, 16]), paddle.triu(paddle.full([1, 1, 5, 5], -1e9), 1)
    calibrated(model, (x, mask)).eval()
    spec = [InputSpec([None, None, 16]), InputSpec([1, 1, None, None])]
    result = paddle_qat.export(model, path, spec)
    x, mask = x[:1, :3], mask[..., :3, :3]
    assert relative_error(run_file(path, x, mask), model(x, mask).numpy()) < 5e-3
    assert len(result.integer_layers) == (6 if path.suffix else 0)


LARGE_FAMILIES = ("alexnet", "densenet", "googlenet", "inception_v3", "resnext")


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[pytest.mark.slow] * (name in LARGE_FAMILIES)) for name in FAMILIES],
)
def test_every_vision_family_runs_on_integers(onnx_path, family):
    factory, size = FAMILIES[family]
    x = paddle.randn([2, *size])
    result = paddle_qat.export(calibrated(factory(), x), onnx_path, [x[:1]])
    assert result.float_layers == {"squeezenet": ["_conv9"], "lenet": ["features.0"]}.get(
        family, []
    )
    assert result.relative_difference < 0.1


def test_a_float_model_exports(path):
    model, x = small_cnn(), images()
    paddle_qat.export(model, path, IMAGES)
    assert_close(run_file(path, x), model.eval()(x).numpy(), atol=1e-5)


class Sixteenths(nn.Layer):
    def forward(self, x):
        return x + ((x * 16).round().clip(-100, 100) / 16 - x).detach()


class Declared(Sixteenths):
    scale = 1 / 16

    def integer_grid(self, x):
        return self.scale, 100, 0, 200


@pytest.mark.parametrize("slot", ["weight_quantize_layer", "act_quantize_layer"])
def test_a_custom_quantizer_ships_as_what_it_computes(path, slot):
    x = images(16)
    result = assert_ships(calibrated(small_cnn(), x, **{slot: Sixteenths}), path, x)
    role = "weight" if slot.startswith("weight") else "input"
    assert "Sixteenths gives no integer_grid" in result.float_sites[f"the {role} of '0'"]
    assert result.integer_layers == []


def test_a_custom_quantizer_can_declare_its_grid(onnx_path):
    x = paddle.randn([32, 6])
    model = calibrated(
        with_biases(mlp()), x, weight_quantize_layer=Declared, act_quantize_layer=Declared
    )
    result = assert_ships(model, onnx_path, x, [x])
    assert (result.float_sites, result.integer_layers) == ({}, ["0", "2"])


@pytest.mark.parametrize(
    ("slot", "scale", "error", "words"),
    [
        ("act_quantize_layer", 1 / 3, check.ExportMismatchError, "part at the input of '0'"),
        ("act_quantize_layer", -1, ValueError, "integer_grid on the input of '0'"),
        ("weight_quantize_layer", 1 / 3, ValueError, "not finite multiples of its scale"),
    ],
)
def test_a_wrong_declaration_is_caught(path, slot, scale, error, words):
    wrong = Declared()
    wrong.scale = scale
    with pytest.raises(error, match=words):
        paddle_qat.export(calibrated(small_cnn(), images(), **{slot: wrong}), path, FIXED)
    assert list(path.parent.iterdir()) == []


def test_the_check_finds_a_small_fault_in_one_layer(path, monkeypatch):
    weight_scale = integers._scale_for

    def faulty(biases, weight):
        if weight.levels.shape == (4, 4, 1, 1):
            weight.scale = weight.scale * np.float32(1.03)
        return weight_scale(biases, weight)

    monkeypatch.setattr(integers, "_scale_for", faulty)
    model = calibrated(nn.Sequential(conv(), nn.Conv2D(4, 4, 1), nn.ReLU(), conv()), images())
    with pytest.raises(check.ExportMismatchError, match="part at the output of '2'"):
        paddle_qat.export(model, path, FIXED)


def test_the_check_finds_python_that_tracing_froze(path):
    model = Net(lambda m, x: m.a(x) * (1 if paddle.in_dynamic_mode() else 1.1), a=conv())
    with pytest.raises(check.ExportMismatchError, match="outputs are off by"):
        paddle_qat.export(calibrated(model, images()), path, FIXED)


def test_a_subclass_hooks_and_weight_norm_ship(path):
    class Shifted(nn.Conv2D):
        def forward(self, x):
            return super().forward(x) + 1

    model, x = (
        nn.Sequential(nn.utils.weight_norm(conv()), nn.ReLU(), Shifted(4, 4, 1), conv()),
        images(),
    )
    model[3].register_forward_post_hook(lambda layer, args, y: y * 2)
    calibrated(with_biases(model), x, weight_bits=4, activation_bits=4)
    model[0].weight_g.set_value(model[0].weight_g * 0.7)
    assert_ships(model, path, x)


def test_sync_batch_norm_ships(path):
    model, x = calibrated(small_cnn(), images(), traced=False), images()
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))
    paddle_qat.export(synced, path, FIXED)
    assert relative_error(run_file(path, x), model.eval()(x).numpy()) < 0.02


def test_the_model_is_the_same_afterwards_and_trains_on(path):
    x, labels = images(), paddle.randint(0, 3, [4])
    model = paddle_qat.quantize(
        small_cnn(), x, weight_bits=4, act_preprocess_layer=PACT, quant_delay=1
    )
    train(model, x, labels, 1)
    twin, before = copy.deepcopy(model), (structure_of(model), state_of(model))
    paddle_qat.export(model, path, IMAGES)
    assert paddle.in_dynamic_mode()
    assert structure_of(model) == before[0]
    assert_state(model, before[1])
    assert train(model, x, labels, 3) == train(twin, x, labels, 3)


def test_unseen_ranges_are_refused(path):
    with pytest.raises(ValueError, match=r"no range yet for the input of '0'.*calibrate"):
        paddle_qat.export(paddle_qat.quantize(small_cnn()), path, FIXED)


def test_a_layer_that_inference_never_reaches_needs_no_range(path):
    model = Net(lambda m, x: m.a(x) + m.b(x) if m.training else m.a(x), a=conv(), b=conv())
    with pytest.warns(UserWarning, match="no range for the input of 'b'"):
        calibrated(model, images())
    assert paddle_qat.export(model, path, FIXED).float_layers == ["a"]


def test_unsupported_ops_are_listed_and_an_earlier_file_stays(onnx_path):
    earlier = paddle_qat.export(conv(), onnx_path, FIXED).files[0].read_bytes()
    odd = [Net(lambda m, x: paddle.lgamma(x.abs())), Net(lambda m, x: paddle.i0(x))]
    with pytest.raises(ValueError, match=r"(?s)lgamma.*in 1.*i0.*in 2"):
        paddle_qat.export(calibrated(nn.Sequential(conv(), *odd), images()), onnx_path, FIXED)
    assert [file.read_bytes() for file in onnx_path.parent.iterdir()] == [earlier]


def test_a_failure_between_two_files_leaves_the_earlier_export_whole(tmp_path, monkeypatch):
    paddle_qat.export(small_cnn(), tmp_path / "model", FIXED)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    replace = os.replace

    def full_disk(source, target):
        if str(target).endswith(".pdiparams"):
            raise OSError("No space left")
        replace(source, target)

    monkeypatch.setattr(os, "replace", full_disk)
    with pytest.raises(OSError, match="No space"):
        paddle_qat.export(calibrated(small_cnn(), images()), tmp_path / "model", FIXED)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_missing_extra_names_its_install_command(onnx_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ImportError, match="pip install onnx onnx_ir onnxruntime"):
        paddle_qat.export(mlp(), onnx_path, [InputSpec([1, 6])])


@pytest.mark.parametrize(
    ("name", "spec", "options", "error", "words"),
    [
        ("m.onnx", None, {}, TypeError, "input_spec must list"),
        ("m.onnx", [[None, 6]], {}, TypeError, "input_spec must list"),
        ("m.onnx", [InputSpec([None, 5])], {}, ValueError, r"shapes \[\(2, 5\)\].*input_spec"),
        ("m.onnx", [InputSpec([None, 6])], {"inputs": np.ones((1, 7))}, ValueError, "inputs must"),
        ("out/", [InputSpec([None, 6])], {}, ValueError, "must name a file"),
    ],
)
def test_bad_arguments(tmp_path, name, spec, options, error, words):
    with pytest.raises(error, match=words):
        paddle_qat.export(mlp(), f"{tmp_path}/{name}", spec, **options)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("with_onnx", [False, True])
@pytest.mark.parametrize("activations", ["moving_average_abs_max", "abs_max", "lsq_act"])
def test_save_quantized_model(tmp_path, with_onnx, activations):
    qat = ImperativeQuantAware(
        activation_quantize_type=activations, fuse_conv_bn=True, onnx_format=with_onnx
    )
    model, x = qat.quantize(nn.Sequential(conv(4, 128), batch_norm(128), conv(128, 128))), images()
    paddle_qat.calibrate(model, [x])
    prefix = tmp_path / "new" / "v1.5"
    qat.save_quantized_model(layer=model, path=str(prefix), input_spec=FIXED)
    files = {file.name: file.stat().st_size for file in prefix.parent.iterdir()}
    more = ["v1.5.onnx"] * with_onnx + ["v1.5.pdmodel"] * (activations != "abs_max")
    assert set(files) == {"v1.5.json", "v1.5.pdiparams", *more}
    assert files["v1.5.pdiparams"] < 0.27 * 4 * 9 * 128 * 132
    expected = model.eval()(x).numpy()
    assert relative_error(paddle.jit.load(str(prefix))(x).numpy(), expected) < 1e-3
    assert relative_error(run_paddle(prefix, [x.numpy()])[0], expected) < 1e-3


def test_save_quantized_model_takes_the_spec_of_to_static(tmp_path):
    qat, x = ImperativeQuantAware(), paddle.randn([3, 6])
    model = qat.quantize(mlp())
    model(x)
    with pytest.raises(ValueError, match="input_spec is needed"):
        qat.save_quantized_model(model, tmp_path / "model")
    expected = model.eval()(x).numpy()
    paddle.jit.to_static(model, input_spec=[InputSpec([None, 6])], full_graph=True)
    qat.save_quantized_model(model, tmp_path / "model")
    assert_close(run_file(tmp_path / "model", x), expected)
    assert_same(model(x).shape, [3, 3])
