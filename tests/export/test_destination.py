"""Export destroys nothing that it did not write, and leaves no files that disagree."""

import os
from contextlib import contextmanager
from pathlib import Path

import onnx
import paddle
import pytest
from helpers import Net
from paddle import nn
from paddle.static import InputSpec

import paddle_qat
from paddle_qat import export, load_inference_model
from paddle_qat._export.onnx import files as onnx_files
from paddle_qat.slim import QAT

SPEC = [InputSpec([None, 8], name="x")]


def saved(folder, configs=(), name="inference", classes=4):
    paddle.jit.save(nn.Sequential(nn.Linear(8, classes)), str(folder / name), SPEC)
    for file, text in dict(configs).items():
        (folder / file).write_text(text, "utf-8")
    return load_inference_model(folder / name)


def reads(letters, decoder="CTCLabelDecode"):
    listed = "".join(f"  - {letter}\n" for letter in letters)
    return {"inference.yml": f"PostProcess:\n  name: {decoder}\n  character_dict:\n{listed}"}


def for_paddle(model):
    x = paddle.randn([8, 8])
    return paddle_qat.calibrate(paddle_qat.quantize(model, x, target="paddle"), [x])


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@contextmanager
def refused(folder, words, kind=FileExistsError):
    before = contents(folder)
    with pytest.raises(kind, match=words):
        yield
    assert contents(folder) == before


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def test_the_source_stays_even_if_export_wrote_it(out):
    export(nn.Linear(8, 4), out / "inference", SPEC)
    (link := out.with_name("link")).symlink_to(out)
    with refused(out, "float model that this one was loaded from"):
        export(for_paddle(load_inference_model(out)), link / "inference")


def test_a_model_that_paddle_saved_stays(out):
    saved(out)
    with refused(out, "inference.json has no stamp"):
        export(for_paddle(nn.Sequential(nn.Linear(8, 4))), out / "inference", SPEC)


@pytest.mark.parametrize(
    ("present", "name"),
    [("m.onnx", "m.onnx"), ("m.onnx.data", "m.onnx"), ("m.pdiparams", "m"), ("m.pdmodel", "m")],
)
def test_any_other_file_stays_unless_it_is_empty(present, name, out):
    (out / present).write_bytes(b"theirs")
    with refused(out, f"{present} has no stamp"):
        export(nn.Linear(8, 4), out / name, SPEC)
    (out / present).write_bytes(b"")
    assert all(file.stat().st_size for file in export(nn.Linear(8, 4), out / name, SPEC).files)


def test_each_of_paddles_forms_replaces_the_other(out):
    plain, aimed = nn.Linear(8, 4), for_paddle(nn.Sequential(nn.Linear(8, 4)))
    for model, program in ((plain, "m.json"), (aimed, "m.pdmodel"), (plain, "m.json")):
        export(model, out / "m", SPEC)
        assert set(contents(out)) == {program, "m.pdiparams"}


def test_the_weights_of_an_earlier_large_file_go(out, monkeypatch):
    with monkeypatch.context() as patches:
        patches.setattr(onnx_files, "_MOST_BYTES_INSIDE", 0)
        assert len(export(nn.Linear(8, 99), out / "m.onnx", SPEC).files) == 2
    export(nn.Linear(8, 4), out / "m.onnx", SPEC)
    assert set(contents(out)) == {"m.onnx"}


def test_another_models_config_stays(tmp_path, out):
    saved(out, reads("xyz"))
    with refused(out, "inference.yml belongs to inference.json"):
        export(saved(tmp_path / "a", reads("abc")), out / "inference.onnx")


@pytest.mark.parametrize("name", ["model.onnx", "model"])
def test_a_config_is_replaced_with_its_model_and_goes_with_it(name, tmp_path, out):
    for labels in ("[cat, dog]", "[dog, cat]"):
        export(saved(tmp_path / "a", {"infer_cfg.yml": labels}, "model"), out / name)
        assert (out / "infer_cfg.yml").read_text() == labels
    export(nn.Linear(8, 4), out / name, SPEC)
    assert "infer_cfg.yml" not in contents(out)


def test_hand_edits_stay_with_their_model_and_stop_another(tmp_path, out):
    model, config = saved(tmp_path / "a", reads("abc")), out / "inference.yml"
    export(model, out / "inference.onnx")
    config.write_text(edited := config.read_text() + "threshold: 0.3\n")
    for _ in range(2):
        assert config in export(model, out / "inference.onnx").files
    assert config.read_text() == edited
    with refused(out, "was edited"):
        export(saved(tmp_path / "b", reads("xyz")), out / "inference.onnx")


def test_a_config_that_another_form_still_needs_stays(tmp_path, out):
    model = saved(tmp_path / "a", reads("abc"))
    for name in ("inference.onnx", "inference"):
        export(model, out / name)
    with refused(out, "belongs to inference.json"):
        export(saved(tmp_path / "b", reads("xyz")), out / "inference.onnx")


def test_the_sources_config_never_becomes_exports_own(out):
    export(saved(out, reads("abc")), out / "inference.onnx")
    export(nn.Linear(8, 4), out / "inference.onnx", SPEC)
    assert (out / "inference.yml").read_text() == reads("abc")["inference.yml"]


def test_paddlesegs_config_names_the_new_files(tmp_path, out):
    config = "Deploy:\n  model: model.pdmodel\n  params: 'model.pdiparams' # Weights\n"
    export(saved(tmp_path / "a", {"deploy.yaml": config}, "model"), out / "int8")
    expected = "Deploy:\n  model: int8.json\n  params: int8.pdiparams # Weights\n"
    assert (out / "deploy.yaml").read_text() == expected


@pytest.mark.parametrize("name", ["inference.onnx", "inference"])
@pytest.mark.parametrize("letters", ["abcde", "abcdefghijk"])
def test_characters_must_fit_the_classes(letters, name, tmp_path, out):
    with refused(out, f"lists {len(letters)} characters, but the model has 8", ValueError):
        export(saved(tmp_path / "a", reads(letters), classes=8), out / name)


def test_characters_are_only_those_of_the_models_own_list(tmp_path, out):
    def metadata(model):
        export(model, path := out / str(id(model)) / "inference.onnx")
        return {entry.key: entry.value for entry in onnx.load(path).metadata_props}

    tokenizer = "PostProcess:\n  character_dict:\n    fast_tokenizer_file: {}\n"
    models = (
        saved(tmp_path / "a", reads("abc")),
        saved(tmp_path / "a", name="neighbour"),
        saved(tmp_path / "b", {"inference.yml": tokenizer}),
    )
    assert [*map(metadata, models)] == [{"character": "a\nb\nc"}, {}, {}]


@pytest.mark.filterwarnings("ignore:.*was left out")
def test_an_onnx_file_that_is_left_out_takes_the_last_one_along(out):
    for ending, has_onnx in ((paddle.sqrt, True), (paddle.lgamma, False)):
        quanter = QAT({})
        model = quanter.quantize(
            Net(lambda m, x, f=ending: f(m.fc(x).abs() + 1), fc=nn.Linear(8, 4))
        )
        model(paddle.randn([8, 8]))
        quanter.save_quantized_model(model, out / "m", SPEC)
        assert (out / "m.onnx").exists() == has_onnx


def test_a_locked_file_is_named_and_the_others_come_back(out, monkeypatch):
    """On Windows an open file cannot be replaced."""
    export(nn.Linear(8, 4), out / "m", SPEC)

    def unless_locked(move):
        def moved(source, target, **options):
            if Path(target) == out / "m.pdiparams":
                raise PermissionError(13, "Access is denied")
            move(source, target, **options)

        return moved

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, unless_locked(getattr(os, name)))
    with refused(out, r"Close any program.*m\.pdiparams", PermissionError):
        export(nn.Linear(8, 5), out / "m", SPEC)
