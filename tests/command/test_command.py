"""``paddle-qat`` from a folder to its reports, on small models that do what they say."""

import json
import re
import signal
import subprocess
import sys
from functools import partial
from html.parser import HTMLParser
from unittest import mock

import cv2
import numpy as np
import paddle
import pytest
from helpers import Net
from paddle import nn
from paddle.nn import functional as F
from saved_models import OPEN, blotches, operations, saved, write
from target_models import session_of

import paddle_qat
from paddle_qat._command import other_runtime, route
from paddle_qat._command.cli import main

MARKUP = "<b id=x>"
STEPS = {"ResizeImage": {"size": 16}}, {"NormalizeImage": {"scale": "1./255."}}
CONFIG = operations(*STEPS, PostProcess={"Topk": {"label_list": [MARKUP] * 9}})


def classifier():
    layers = nn.Conv2D(3, 8, 3, 2), nn.ReLU(), nn.Conv2D(8, 8, 3), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(200, 16), nn.Linear(16, 9), nn.Softmax())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    paddle.seed(0)
    return saved(classifier(), tmp_path_factory.mktemp("模型"), CONFIG, x=(-1, 3, 16, 16))


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("图片")
    for index in range(60):
        write(folder / "a&lt" / f"图 {index}.png", blotches(20, 24, index))
    return folder


def run(model, pictures, out, *flags):
    code = main([str(x) for x in (model, pictures, "--out", out, *flags)])
    return code, json.loads((out / "report.json").read_text("utf-8"))


def test_its_figures_are_those_of_the_file(model, pictures, tmp_path, capsys):
    code, report = run(model, pictures, out := tmp_path / "a" / "out")
    names = ["inference.onnx", "inference.yml", "report.html", "report.json"]
    assert (code, sorted(x.name for x in out.iterdir())) == (0, names)
    assert (out / "inference.yml").read_bytes() == (model / "inference.yml").read_bytes()
    assert len({name for part in report["examples"].values() for name in part}) == 60

    loaded, session = paddle_qat.load_inference_model(model), session_of(out / "inference.onnx")
    same, same_when_moved = [], []
    for name in report["examples"]["reporting"]:
        pixels = cv2.imdecode(np.fromfile(name, np.uint8), cv2.IMREAD_COLOR)
        moved = write(
            tmp_path / "moved.png", np.pad(pixels, [(1, 0), (1, 0), (0, 0)], "edge")[:-1, :-1]
        )
        (batch,), (other,) = (paddle_qat.load_pictures(loaded, x) for x in (name, moved))
        same.append(session.run(None, batch)[0].argmax() == loaded(batch).argmax().item())
        same_when_moved.append(loaded(other).argmax().item() == loaded(batch).argmax().item())
    assert (report["agreement"], report["floor"]) == (np.mean(same), np.mean(same_when_moved))
    assert report["floor"] < 1 and report["speed"] > 0
    sizes = [x.stat().st_size for x in (*model.glob("*.json"), *model.glob("*.pdiparams"))]
    assert report["size"] == (out / "inference.onnx").stat().st_size / sum(sizes)
    assert [attempt["method"] for attempt in report["attempts"]] == ["calibrated"]
    assert re.search(
        r"Agreement .*give or take.*Floor .*Speed .*Size .*Use ", capsys.readouterr().out, re.S
    )


@pytest.mark.parametrize("factor", [1.1, 1.7])
def test_it_says_if_openvino_is_clearly_faster(
    factor, model, pictures, tmp_path, capsys, monkeypatch
):
    measured, run_apart = [], other_runtime.run_apart
    monkeypatch.setattr(other_runtime, "_LEAST_SECONDS", 0)
    monkeypatch.setattr(
        other_runtime, "run_apart", lambda *x: measured.append(run_apart(*x)) or factor
    )
    _, report = run(model, pictures, tmp_path, "--quick")
    assert report["openvino_speed"] == factor and measured[0] > 0
    assert (f"OpenVINO runs the model {factor} times" in capsys.readouterr().out) == (factor > 1.2)
    assert not any("openvino" in file.name for file in tmp_path.rglob("*"))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_a_file_that_falls_short_is_written_and_says_so(model, pictures, tmp_path, capsys):
    bits = "--weight-bits", 2, "--activation-bits", 2
    code, report = run(model, pictures, tmp_path, *bits, "--quick")
    assert (code, report["met"]) == (3, False)
    assert report["agreement"] < report["floor"] - 0.01
    assert "falls SHORT" in capsys.readouterr().out
    page = Page(tmp_path / "report.html")
    assert all(words in page.text for words in ("falls SHORT", MARKUP, "a&lt"))
    assert ("b", {"id": "x"}) not in page.tags
    assert sum(tag == "img" for tag, _ in page.tags) == 2 * min(
        round(28 * (1 - report["agreement"])), 12
    )


def test_it_fine_tunes_and_then_leaves_layers_float(model, pictures, tmp_path, monkeypatch):
    monkeypatch.setattr(route, "finetune", partial(paddle_qat.finetune, steps=2))
    code, report = run(model, pictures, tmp_path, "--weight-bits", 1, "--activation-bits", 2)
    tried = {attempt["method"]: attempt["agreement"] for attempt in report["attempts"]}
    assert list(tried)[:2] == ["calibrated", "fine-tuned"]
    assert list(tried)[2].endswith("with 1 layer left float")
    assert tried[report["method"]] >= max(tried.values()) - 0.01
    assert set(report["left_float"]) <= set(report["float_layers"])
    assert code == 3 * (report["agreement"] < report["floor"] - 0.01)


def test_a_remedy_that_fails_leaves_the_earlier_file(model, pictures, tmp_path, monkeypatch):
    monkeypatch.setattr(route, "finetune", mock.Mock(side_effect=RuntimeError("no gradient")))
    code, report = run(model, pictures, tmp_path, "--weight-bits", 1, "--activation-bits", 2)
    assert (code, report["method"]) == (3, "calibrated")
    assert "stopped early: no gradient" in report["warnings"][-1]


def test_the_search_for_the_fewest_float_layers():
    class Scripted(route.Route):
        def __init__(self, needed):
            self.needed, self.tried, self.settings = needed, [], route.Settings()

        def _by_harm(self):
            return [f"layer_{index}" for index in range(40)]

        def _attempt(self, is_tuned, float_layers=()):
            self.tried.append((is_tuned, len(float_layers)))
            return route.Attempt(is_tuned, float_layers, None)

        def _is_enough(self, attempt):
            return len(attempt.float_layers) >= self.needed

    assert len((search := Scripted(7))._search().float_layers) == 7
    assert search.tried[:4] == [(False, 0), (True, 0), (False, 1), (False, 3)]
    assert (hopeless := Scripted(21))._search().float_layers == ()
    assert hopeless.tried[-1] == (False, 20)


def brightness(kernel, outputs=1):
    layer = nn.Conv2D(3, outputs, kernel, kernel)
    signs = paddle.to_tensor([1.0, -1.0][:outputs]).reshape([-1, 1, 1, 1])
    layer.weight.set_value(signs * (1 + paddle.rand(layer.weight.shape) / 4) * 4 / kernel**2)
    return layer


class Detector(nn.Layer):
    """A box for each bright quarter."""

    def __init__(self):
        super().__init__()
        self.scores = brightness(8)

    def forward(self, image, scale_factor):
        corners = [[[x, y, x + 8.0, y + 8.0] for y in (0, 8) for x in (0, 8)]]
        boxes = paddle.to_tensor(corners) / scale_factor.flip(1).tile([1, 2]).unsqueeze(1)
        scores = F.sigmoid(self.scores(image)).flatten(2)
        rows, _, counts = paddle._C_ops.multiclass_nms3(
            boxes, scores, None, 0.1, 9, 9, 0.5, True, 1.0, -1
        )
        return rows, counts


HALVES = {"mean": [0.5] * 3, "std": [0.5] * 3}
TASKS = {
    "boxes": lambda: (
        Detector(),
        {
            "Preprocess": [
                {"type": "Resize", "target_size": 16, "keep_ratio": False},
                {"type": "NormalizeImage", **HALVES},
            ]
        },
        "infer_cfg.yml",
        {"image": (1, 3, 16, 16), "scale_factor": (1, 2)},
    ),
    "masks": lambda: (
        Net(lambda m, x: m.conv(x).argmax(1), conv=brightness(2, 2)),
        {"Deploy": {"transforms": [{"type": "Normalize"}]}},
        "deploy.yaml",
        {"x": OPEN},
    ),
}


@pytest.mark.parametrize("task", TASKS)
def test_the_suites_folders(task, pictures, tmp_path):
    layer, config, name, shapes = TASKS[task]()
    folder = saved(layer, tmp_path / "model", config, name, "model", **shapes)
    _, report = run(folder, pictures, out := tmp_path / "out", "--quick")
    assert report["task"] == task
    assert min(report["agreement"], report["floor"]) > 0.7
    assert (out / "model.onnx").is_file() and (out / name).is_file()
    _, rough = run(folder, pictures, out, "--quick", "--activation-bits", 2)
    assert rough["agreement"] < report["agreement"]
    assert any(tag == "img" for tag, _ in Page(out / "report.html").tags)


@pytest.mark.parametrize(
    ("target", "file"), [("paddle", "inference.pdmodel"), ("openvino", "inference.onnx")]
)
def test_other_targets_are_judged_in_their_runtimes(model, pictures, target, file, tmp_path):
    _, report = run(model, pictures, tmp_path, "--quick", "--target", target)
    assert (report["file"], report["target"]) == (file, target)
    assert report["agreement"] > 0.85


def test_bad_input_is_named_before_any_long_work(model, pictures, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(route, "quantize", pytest.fail)
    for index in range(9):
        write(tmp_path / "few" / f"{index}.png", blotches(9, 9, index % 3))
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "inference.onnx").write_text("another tool's")
    bare = saved(classifier(), tmp_path / "bare", x=OPEN)
    plain, out = ("--mean", 0.5, "--std", 0.5), ("--out", tmp_path / "out")
    for arguments, words in [
        ((model, tmp_path / "few", *out), "Too few pictures: there are 3 different"),
        ((model, tmp_path / "none", *out), "none does not exist"),
        ((model, pictures, *out, "--size", 8, *plain), "does not fit the model"),
        ((bare, pictures, *out, "--size", 40, *plain), "does not fit the model, which fails"),
        ((bare, pictures, *out), "no config.*--config"),
        ((model, pictures, *out, "--task", "text"), "--task says that the model gives text"),
        ((model, pictures, "--out", tmp_path / "taken"), "inference.onnx has no stamp"),
        ((model, pictures, "--out", model, "--target", "paddle"), "is the float model"),
    ]:
        assert main(list(map(str, arguments))) == 1
        assert re.search(f"error: .*{words}", capsys.readouterr().err)
    assert sorted(x.name for x in tmp_path.iterdir()) == ["bare", "few", "taken"]
    with pytest.raises(SystemExit, match="2"):
        main([str(model), str(pictures), "--weight-bits", "9"])


@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGINT for one process")
def test_ctrl_c_leaves_nothing(model, pictures, tmp_path):
    command = [sys.executable, "-m", "paddle_qat", model, pictures, "--out", tmp_path / "out"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "Calibrate on" in line)
        process.send_signal(signal.SIGINT)
        rest = process.stderr.read()
    assert (process.returncode, list(tmp_path.iterdir())) == (130, [])
    assert "Interrupted" in rest and "Traceback" not in rest
