"""Saved models as layers. Each op's arithmetic is compared in ``tests/export/onnx_parity.py``."""

import copy
import json
import pickle
import shutil

import numpy as np
import onnx
import paddle
import pytest
from helpers import (
    assert_close,
    assert_same,
    batch_norm,
    conv,
    images,
    no_warnings,
    relative_error,
    report,
    train,
)
from paddle import nn
from paddle.nn import functional as F
from paddle.static import InputSpec
from target_models import Gated, session_of
from versions import PICKLED

import paddle_qat
from paddle_qat import Rule, load_inference_model
from paddle_qat._export.capture import capture
from paddle_qat._export.paddle.legacy_format import LegacyFormat
from paddle_qat.preprocess import PACT

SPEC = [InputSpec([None, 4, None, None], name="image")]


class Classifier(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body, self.up = Gated(), nn.Conv2DTranspose(4, 6, 2, 2)
        self.drop, self.norm, self.head = nn.Dropout(0.1), nn.LayerNorm(6), nn.Linear(6, 5)

    def forward(self, image):
        return F.softmax(self.head(self.norm(self.drop(self.up(self.body(image)).mean([2, 3])))))


def save(model, folder, spec=SPEC, form=".json"):
    model.eval()
    if form == ".json":
        paddle.jit.save(copy.deepcopy(model), str(folder / "inference"), spec)
    else:
        LegacyFormat().write(capture(model, spec), folder / "inference", [])
    return folder


@pytest.fixture(scope="module", params=[".json", ".pdmodel"])
def saved(request, tmp_path_factory):
    paddle.seed(0)
    model = Classifier()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.set_value(paddle.randn(parameter.shape) / 4)
    return model, save(model, tmp_path_factory.mktemp("model"), form=request.param)


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved[1], tmp_path / "model")


def program_in(folder):
    return next(path for path in folder.iterdir() if path.suffix in (".json", ".pdmodel"))


def test_it_computes_the_same_with_the_same_gradients(saved):
    model, loaded, x = saved[0], load_inference_model(saved[1]), images()
    x.stop_gradient = False
    assert not loaded.training
    assert_close(loaded(x), model(x))
    assert_close(*(paddle.grad(each(x)[:, 0].sum(), x)[0] for each in (loaded, model)))
    kinds = [type(layer) for layer in loaded.sublayers()]
    assert [kinds.count(k) for k in (nn.Conv2D, nn.Conv2DTranspose, nn.BatchNorm2D)] == [4, 1, 1]
    assert [kinds.count(kind) for kind in (nn.Linear, nn.LayerNorm)] == [1, 1]
    sizes = [sorted(int(p.size) for p in each.parameters()) for each in (loaded, model)]
    assert sizes[0] == sizes[1]


def test_each_way_to_name_it_gives_the_same_names(folder):
    paths = folder, folder / "inference", program_in(folder), str(folder / "inference.pdiparams")
    (folder / "config.json").write_text("{}")
    before = paddle.get_rng_state()[0].current_seed(), paddle.rand([1]).item()
    paddle.seed(before[0])
    assert len({tuple(load_inference_model(path).state_dict()) for path in paths}) == 1
    assert paddle.rand([1]).item() == before[1]


class TwoInputs(nn.Layer):
    def __init__(self):
        super().__init__()
        self.conv = conv()

    def forward(self, x, scale):
        y = self.conv(x)
        return y * scale.reshape([-1, 1, 1, 1]), self.conv(y).argmax(1)


def test_inputs_in_order_by_name_or_as_a_dict(tmp_path):
    spec, model = [*SPEC, InputSpec([None], name="scale.1")], TwoInputs()
    loaded, x, scale = load_inference_model(save(model, tmp_path, spec)), images(), paddle.rand([4])
    named = {"scale.1": scale, "image": x.numpy()}
    assert len(loaded.sublayers()) == 1
    for outputs in (loaded(x, scale), loaded(**named), loaded(named | {"label": 1})):
        assert_close(outputs[0], model(x, scale)[0])
        assert_same(outputs[1], model(x, scale)[1])
    with pytest.raises(TypeError, match=r"takes the inputs \['image', 'scale.1'\]"):
        loaded(x)
    with no_warnings():
        paddle_qat.calibrate(paddle_qat.quantize(loaded, named), [(x, scale, "a label")])
        assert_same(loaded(x, scale)[0], loaded(**named)[0])


@pytest.mark.parametrize("clone", [copy.deepcopy, PICKLED])
def test_rules_plugins_training_and_checkpoints(saved, clone):
    def quantized():
        model = load_inference_model(saved[1])
        last = next(name for name, x in model.named_sublayers() if isinstance(x, nn.Linear))
        rules = [Rule(last, weight_bits=4, act_preprocess_layer=PACT), Rule("add_*", skip=True)]
        return paddle_qat.quantize(model, x, target="onnxruntime", rules=rules)

    x, labels = images(8), paddle.randint(0, 5, [8])
    model = paddle_qat.calibrate(quantized(), [x]).train()
    losses = train(model, x, labels, 20, paddle.optimizer.Adam(0.02, parameters=model.parameters()))
    assert losses[-1] < losses[0] - 0.02
    assert 4 in {row["bits"] for row in report(model, "sites")}
    other = quantized()
    assert paddle_qat.load_state_dict(other, model.state_dict()).missing == []
    assert_same(other(x), model.eval()(x))
    assert_same(clone(model)(x), model(x))


@pytest.mark.parametrize("target", [None, "onnxruntime", "openvino", "tensorrt", "paddle"])
def test_every_target_exports_it_with_its_own_spec(saved, target, tmp_path):
    model, x = load_inference_model(saved[1]), images(8)
    paddle_qat.calibrate(paddle_qat.quantize(model, x, target=target), [x])
    result = paddle_qat.export(model, tmp_path / ("m" if target == "paddle" else "m.onnx"))
    assert len(result.integer_layers) >= 4
    assert result.checked_on == "calibration inputs"
    assert max(result.error, result.quantization_error) < 0.2


def test_finetune_and_summary(saved):
    model, batches = load_inference_model(saved[1]), [images(16) for _ in range(20)]
    paddle_qat.quantize(model, batches[0], target="onnxruntime", weight_bits=4)
    assert paddle_qat.finetune(model, batches, steps=4).error < 1
    assert paddle_qat.summary(model, batches[:1]).to_dict()["sensitivity"][0]["harm"] > 0


@pytest.mark.parametrize("full_graph", [True, False])
def test_to_static(saved, full_graph):
    model, x = load_inference_model(saved[1]), images()
    expected = model(x)
    assert_close(paddle.jit.to_static(model, full_graph=full_graph, backend=None)(x), expected)


class Branching(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.large, self.small, self.turn = conv(), conv(), conv(), conv()
        self.switch = self.create_parameter([1], default_initializer=nn.initializer.Constant(1))

    def forward(self, x):
        y = F.relu(self.first(x))
        if self.switch:
            y = y * 2
        y = F.relu(self.large(y) + y) if x.mean() > 0 else self.small(y) * 0.5 + y
        turns = paddle.zeros([])
        while turns < x.mean().abs():
            y, turns = F.tanh(self.turn(y)), turns + 1
        return y


def test_branches_and_loops(tmp_path):
    model = Branching()
    loaded = load_inference_model(save(model, tmp_path, [InputSpec([None, 4, 8, 8])]))
    batches = [images() + shift for shift in (0.5, -0.5, 1.5, -2.5)]
    for x in batches:
        assert_close(loaded(x), model(x), atol=1e-5)
    paddle_qat.calibrate(paddle_qat.quantize(loaded, batches[0], target="onnxruntime"), batches)
    paddle_qat.export(loaded, tmp_path / "m.onnx")
    session = session_of(tmp_path / "m.onnx")
    for x in batches:
        assert relative_error(session.run(None, {"x": x.numpy()})[0], model(x)) < 0.1


class Reader(nn.Layer):
    def __init__(self, kind):
        super().__init__()
        self.table, self.conv = nn.Embedding(9, 4), nn.Conv1D(4, 4, 3, data_format="NLC")
        self.rnn = kind(4, 3, 2, "bidirect")

    def forward(self, ids):
        return self.rnn(self.conv(self.table(ids)))[0]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_embeddings_and_recurrent_layers_are_stock_and_train(kind, tmp_path):
    model, ids = Reader(kind), paddle.randint(0, 9, [2, 7])
    loaded = load_inference_model(save(model, tmp_path, [InputSpec([None, None], "int64")]))
    assert_close(loaded(ids), model(ids))
    assert {kind, nn.Embedding, nn.Conv2D} <= {type(layer) for layer in loaded.sublayers()}
    loaded.train()(ids).sum().backward()
    assert all(p.grad is not None for p in loaded.parameters())


YML = "Global:\n  model_name: m\nPostProcess:\n  character_dict:\n  - 0\n  - '~'\n  - 中\n  - 　\n"


@pytest.mark.parametrize("saved_as", [str, lambda text: "﻿" + text.replace("\n", "\r\n")])
def test_the_file_drops_in(folder, saved_as, tmp_path):
    (folder / "inference.yml").write_bytes(saved_as(YML).encode())
    model, path = load_inference_model(folder), tmp_path / "out" / "inference.onnx"
    result = paddle_qat.export(model, path, metadata={"author": "x"})
    assert result.files == [path, path.with_suffix(".yml")]
    assert path.with_suffix(".yml").read_bytes() == saved_as(YML).encode()
    session = session_of(path)
    metadata = session.get_modelmeta().custom_metadata_map
    assert metadata == {"author": "x", "character": "0\n~\n中\n　"}
    assert [x.name for x in session.get_inputs()] == ["image"]
    assert session.get_outputs()[0].name == {".json": "fetch_name_0"}.get(
        program_in(folder).suffix, "output_0"
    )


def test_another_models_config_stays(folder, tmp_path):
    (folder / "inference.yml").write_text(YML, "utf-8")
    (tmp_path / "inference.yml").write_text("mine")
    with pytest.warns(UserWarning, match="another config"):
        paddle_qat.export(load_inference_model(folder), tmp_path / "rec.onnx")
    assert (tmp_path / "inference.yml").read_text() == "mine"


@pytest.mark.parametrize("name", ["inference.yml", "inference_cls.yaml", "deploy.yaml"])
def test_a_config_goes_with_its_own_model_and_not_with_a_neighbour(folder, name, monkeypatch):
    (folder / name).write_text("Deploy:\n  params: inference.pdiparams\n" * ("deploy" in name))
    program = program_in(folder)
    for suffix in (program.suffix, ".pdiparams"):
        shutil.copy(program.with_suffix(suffix), folder / f"other{suffix}")
    monkeypatch.chdir(folder)
    own, other = (load_inference_model(stem).interface for stem in ("inference", "other"))
    assert (list(own.configs), other.configs) == ([name], {})
    files = program, folder / "inference.pdiparams", folder / name
    assert own.source_files == tuple(str(file.resolve()) for file in files)


def test_names_and_metadata_of_any_model(tmp_path):
    model, path = nn.Sequential(conv(), batch_norm()), tmp_path / "m.onnx"
    paddle_qat.export(model, path, SPEC, output_names=["map"], metadata={"k": "v"})
    assert [y.name for y in onnx.load(path).graph.output] == ["map"]
    for options, words in [
        ({"output_names": ["a", "b"]}, "2 names, but the model has 1"),
        ({"output_names": ["image"]}, "differ from the inputs"),
        ({"metadata": {"character": ["a"]}}, "Join a list"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            paddle_qat.export(model, path, SPEC, **options)
    with pytest.raises(TypeError, match="input_spec must list"):
        paddle_qat.export(model, path)


def cut_short(path, share=0.5):
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])


def other_parameters(folder):
    other = save(nn.Sequential(*(conv() for _ in range(12))), folder / "other")
    shutil.copy(other / "inference.pdiparams", folder)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda f: program_in(f).unlink(), "neither inference.json nor inference.pdmodel"),
        (lambda f: (f / "inference.pdiparams").unlink(), "inference.pdiparams is missing"),
        (lambda f: cut_short(program_in(f)), "cannot be read as a Paddle program"),
        (lambda f: cut_short(program_in(f), 0), "cannot be read as a Paddle program"),
        (lambda f: program_in(f).write_text('{"a": 1}'), "cannot be read as a Paddle program"),
        (lambda f: cut_short(f / "inference.pdiparams"), "pdiparams is truncated"),
        (other_parameters, "does not fit inference"),
        (lambda f: (f / "b.pdiparams").touch(), "several models: b, inference"),
    ],
)
def test_bad_files_are_named(folder, spoil, words):
    spoil(folder)
    with pytest.raises((ValueError, FileNotFoundError), match=words):
        load_inference_model(folder)


@pytest.mark.parametrize("target", [None, "paddle"])
def test_a_quantized_model_is_refused(target, tmp_path):
    model = paddle_qat.calibrate(paddle_qat.quantize(conv(), images(), target=target), [images()])
    paddle_qat.export(model, tmp_path / "m", SPEC)
    with pytest.raises(ValueError, match="already quantized"):
        load_inference_model(tmp_path)


class Inverts(nn.Layer):
    def forward(self, x):
        return paddle.linalg.inv(x)


def test_an_op_that_cannot_be_loaded_is_named(tmp_path):
    with pytest.raises(ValueError, match="inverse: it is not among"):
        load_inference_model(save(Inverts(), tmp_path, [InputSpec([2, 2])]))


class Bomb:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


def test_the_files_are_only_data(tmp_path):
    model, name = conv(), "x'); raise SystemExit #"
    program = save(model, tmp_path) / "inference.json"
    (tmp_path / "inference.pdiparams.info").write_bytes(pickle.dumps(Bomb()))
    program.write_text(program.read_text().replace('"image"', json.dumps(name)))
    x = np.ones([1, 4, 3, 3], "float32")
    assert_close(load_inference_model(tmp_path)(**{name: x}), model(paddle.to_tensor(x)))


def test_a_closed_program_points_here(tmp_path):
    closed = paddle.jit.load(str(save(conv(), tmp_path) / "inference"))
    for use in (paddle_qat.quantize, lambda m: paddle_qat.export(m, tmp_path / "m.onnx", SPEC)):
        with pytest.raises(ValueError, match=r"paddle_qat\.load_inference_model"):
            use(closed)


class Looping(nn.Layer):
    def __init__(self):
        super().__init__()
        self.step = nn.Linear(8, 8)

    def forward(self, state):
        turn = paddle.zeros([], "int64")
        while turn < 3:
            local = self.step(state)
            state, turn = local.sin(), turn + 1
        return state


def test_a_loop_with_a_variable_of_its_own(tmp_path):
    model, x = Looping(), paddle.randn([5, 8])
    loaded = load_inference_model(save(model, tmp_path, [InputSpec([None, 8], name="x")]))
    assert_close(loaded(x), model(x), atol=1e-5)
    paddle_qat.export(loaded, tmp_path / "m.onnx")
    (y,) = session_of(tmp_path / "m.onnx").run(None, {"x": x.numpy()})
    assert_close(y, model(x), atol=1e-5)
