import re

import numpy as np
import paddle
import ppocr
import ppocr_files
import ppocr_pictures
import ppocr_recognition
import pytest
import text_lines
from helpers import Net, assert_close
from paddle import nn
from paddle.nn import functional as F
from paddle.static import InputSpec
from PIL import Image


@pytest.fixture
def labels(tmp_path):
    (tmp_path / "crops").mkdir()
    rows = []
    for index, line in enumerate(text_lines.draw_lines(8, text_lines.find_fonts())):
        line.image.save(tmp_path / "crops" / f"line {index}.png")
        rows.append(f"crops/line {index}.png\t{line.text}\n")
    (tmp_path / "labels.txt").write_text("".join(rows), "utf-8")
    return tmp_path / "labels.txt"


@pytest.fixture
def test_copies():
    try:
        ppocr_files.rapidocr(), ppocr_files.load("cls")
    except ValueError as error:
        pytest.skip(str(error))


@pytest.mark.slow
def test_the_recogniser_on_a_users_lines(test_copies, labels, tmp_path, capsys):
    flags = ["--labels", labels, "--calibration-lines", 3, "--output", tmp_path / "m.onnx"]
    ppocr.main(list(map(str, flags)))
    text = capsys.readouterr().out
    assert "integer kernels: 47 of 47 layers" in text
    assert int(re.search(r"integers and float: (\d+)", text)[1]) <= 16
    assert "On 4 other lines" in text
    right = dict(re.findall(r"^(.+?) +(\d+)\.\d% +\d", text, re.MULTILINE))
    assert len(right) == 5
    assert right["Float"] == right["RapidOCR's float file"] == "100"
    assert int(right["Ours, default"]) >= 75


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", " \n\n").replace("crops/", "crops\\"),
        str.rstrip,
    ],
)
def test_a_label_file_as_people_save_it(labels, saved):
    expected = text_lines.read_label_file(labels)
    labels.write_bytes(saved(labels.read_text("utf-8")).encode())
    assert text_lines.read_label_file(labels) == expected
    assert len(expected) == 8


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"crops/line 0.png words", "Line 1 .* a tab"),
        ("crops/line 0.png\t\u4e2d".encode("gbk"), "not UTF-8"),
        (b"crops/line 0.png\tword\tremark", "Line 1 .* a tab"),
        (b'crops/line 0.png\t"a ""word"""', "quoted as in a CSV"),
        (b"line 0.png\tword", "no file.*--data-dir"),
        (b'crops/line 0.png\t[{"transcription": "a"}]', "for a detector"),
        (b"crops/line 0.png\ta\ncrops/line 0.png\ta", "at least two"),
        (b"labels.txt\ta\ncrops/line 0.png\ta", "cannot be read as an image"),
    ],
)
def test_a_bad_label_file_is_refused_with_its_cause(labels, content, words, capsys):
    labels.write_bytes(content)
    assert ppocr.main(["--labels", str(labels)]) == 1
    assert re.search(f"error: .*{words}", capsys.readouterr().err)


def test_a_line_is_fed_as_paddleocr_feeds_it(tmp_path):
    Image.new("RGB", (20, 10), (255, 0, 51)).save(tmp_path / "line.png")
    pixels = text_lines.Line(tmp_path / "line.png", "").pixels()
    assert_close(pixels[:, :, :96], np.broadcast_to([[[-0.6]], [[-1]], [[1]]], (3, 48, 96)))
    assert pixels.shape == (3, 48, 320)
    assert not pixels[:, :, 96:].any()


def test_no_drawn_phrase_is_on_two_sides():
    parts = ppocr_recognition.split_lines(ppocr.parse(["--test-lines", "200"]))
    assert [len(part) for part in parts] == [32, 96, 200]
    assert len({line.text for part in parts for line in part}) == 328


def page(seed):
    sheet = Image.new("RGB", (260, 260), "white")
    for row, line in enumerate(text_lines.draw_lines(3, text_lines.find_fonts(), seed)):
        sheet.paste(line.image, (8, 20 + 80 * row))
    return sheet


@pytest.mark.slow
def test_the_whole_pipeline_on_a_users_pictures(test_copies, tmp_path, capsys):
    pictures = tmp_path / "图片"
    pictures.mkdir()
    page(0).convert("L").save(pictures / "a 灰色.png")
    turned = Image.Exif()
    turned[0x0112] = 6
    page(1).rotate(90).convert("RGBA").save(pictures / "b.png", exif=turned)
    (pictures / "notes.txt").write_text("no picture")
    ppocr.main([str(pictures), "--output", str(tmp_path / "out"), "--quick"])
    text, errors = capsys.readouterr()
    assert re.search("no picture: .*notes.txt", errors)
    assert re.findall(r"of (\d+) layers run on integers", text) == ["64", "54", "47"]
    assert re.search(r"[23] sure lines in 1 held-out pictures", text)
    assert float(re.search(r"paddle_qat +[\d.]+% +([\d.]+)%", text)[1]) > 60
    assert len(ppocr_files.alphabet_of(tmp_path / "out" / "rec" / "inference.onnx")) == 6625


def layer_of(kernel, weights, biases):
    layer = nn.Conv2D(3, len(biases), kernel, kernel)
    layer.weight.set_value(paddle.ones_like(layer.weight) / layer.weight[0].size)
    layer.weight.set_value(layer.weight * paddle.to_tensor(weights).reshape([-1, 1, 1, 1]))
    layer.bias.set_value(paddle.to_tensor(biases))
    return layer


@pytest.fixture
def toy_folders(test_copies, tmp_path):
    """The detector finds ink, no line is upside down, and a dark column reads as "a"."""

    def find(m, x):
        return F.sigmoid(F.interpolate(m.layer(x), scale_factor=4))

    def read(m, x):
        return F.softmax(m.layer(x).squeeze(2).transpose([0, 2, 1]))

    def turn(m, x):
        return F.softmax(m.layer(x).mean([2, 3]))

    models = {
        "det": Net(find, layer=layer_of(4, [-20.0], [0.0])),
        "cls": Net(turn, layer=layer_of(8, [1.0, -1.0], [9.0, -9.0])),
        "rec": Net(read, layer=layer_of((48, 8), [60.0, -60.0, 1.0], [-20.0, 20.0, -99.0])),
    }
    flags = []
    for kind, model in models.items():
        spec = [InputSpec([None, 3, None if kind == "det" else 48, None], name="x")]
        traced = paddle.jit.to_static(model.eval(), spec, full_graph=True, backend=None)
        paddle.jit.save(traced, str(tmp_path / kind / "inference"))
        flags += [f"--{kind}", str(tmp_path / kind)]
    (tmp_path / "characters.txt").write_text("a\n")
    return [*flags, "--characters", str(tmp_path / "characters.txt")]


def test_a_users_own_folders(toy_folders, tmp_path, capsys):
    (pictures := tmp_path / "图片").mkdir()
    for index in range(2):
        sheet = Image.new("L", (200, 200), 255)
        sheet.paste(0, (20, 40 + 30 * index, 160 - 50 * index, 60 + 30 * index))
        sheet.save(pictures / f"{index}.png")
    ppocr.main([str(pictures), "--output", str(tmp_path / "out"), *toy_folders])
    text = capsys.readouterr().out
    assert [path.parent.name for path in sorted(tmp_path.glob("out/*/report.html"))] == [
        "cls",
        "det",
        "rec",
    ]
    assert "1 sure lines in 1 held-out pictures" in text
    assert re.search(r"paddle_qat +100.0% +100.0%", text)
    assert ppocr_files.alphabet_of(tmp_path / "out" / "rec" / "inference.onnx") == ["", "a", " "]


def test_the_recogniser_alone_from_a_users_folder(toy_folders, labels, tmp_path, capsys):
    flags = ["--labels", labels, "--calibration-lines", 3, "--output", tmp_path / "m.onnx"]
    ppocr.main([*map(str, flags), *toy_folders[-4:]])
    text = capsys.readouterr().out
    assert "integer kernels: 0 of 1 layers" in text and "float is faster" in text
    assert len(re.findall(r"^.+? +\d+\.\d% +\d", text.split("On 4 other lines")[1], re.M)) == 5


def test_no_picture_is_on_two_sides(tmp_path):
    for name in "abcdefg":
        Image.new("L", (2, 2)).save(tmp_path / f"{name}.png")
    learning, scoring = ppocr_pictures.split_pictures(tmp_path, None)
    assert (len(learning), len(scoring), len({*learning, *scoring})) == (5, 2, 7)
    with pytest.raises(ValueError, match="one is held out"):
        ppocr_pictures.split_pictures(tmp_path, tmp_path)


def test_blank_lines_are_no_characters_but_one_space_is(tmp_path):
    (path := tmp_path / "characters.txt").write_bytes("\ufeffa \r\n \r\n\r\nb\r\n   ".encode())
    assert ppocr_files.recogniser_metadata(None, path) == {"character": "a\n \nb"}
    path.write_text("\n")
    with pytest.raises(ValueError, match="is empty"):
        ppocr_files.recogniser_metadata(None, path)
