import subprocess
import sys

import numpy as np
import pytest
from helpers import assert_close, assert_same, no_warnings
from PIL import Image
from saved_models import blotches, operations, taking, write

from paddle_qat import load_pictures

CONFIG = """\
# 配置
PreProcess:
  transform_ops:
  - ResizeImage:
      size: [6, 4]
  - NormalizeImage:
      scale: 1./255.
      mean: [0.5, 0.5, 0.5]
      std: [0.25, 0.25, 0.25]
  - ToCHWImage: null
"""
AS_IT_IS = operations()


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "a.png", np.full((9, 9, 3), (0, 51, 255), np.uint8)).parent


def filled(values, *size):
    return np.broadcast_to(np.reshape(values, (1, -1, 1, 1)), (1, len(values), *size))


@pytest.mark.parametrize(
    "saved",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("1./255.", "'1.0 / 255'").replace(": null", ":").encode(),
        lambda text: text.replace("[6, 4]", "!!python/tuple [6.0, '4']").encode(),
        lambda text: ("---\n" + text.replace("\n", "  \n\n")).rstrip().encode(),
    ],
)
def test_a_config_as_people_save_it(saved, folder):
    (batch,) = load_pictures(taking(saved(CONFIG)), folder)
    assert_close(batch["x"], filled([2, -1.2, -2], 4, 6))
    assert batch["x"].dtype == "float32"


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("ResizeImage", "ResizeImg", "unknown preprocessing step 'ResizeImg'. Did you mean"),
        ("size: [6, 4]", "size: 6\n      keep: 1", "ResizeImage .* unknown option 'keep'"),
        ("[6, 4]", "[6, 400000]", "size of ResizeImage .* from 1 to 8192"),
        ("1./255.", "2**-8", r"scale of NormalizeImage .* is '2\*\*-8'"),
        ("1./255.", "1/0", "scale of NormalizeImage"),
        ("[0.25, 0.25, 0.25]", "0", "std .* other than zero"),
        ("[0.5, 0.5, 0.5]", "[0,5, 0,5, 0,5]", "6 means"),
        ("      size", "    size", "no single name.*indentation"),
        ("      size", "\tsize", "not valid YAML.*line 5"),
        ("ToCHWImage: null", "CropImage: {size: 5}", "does not fit.*cuts 5x5 out of 4x6"),
        ("[6, 4]", "[4, 6]", r"does not fit.*\[1, 3, 6, 4\], but the model takes 'x'"),
        ("PreProcess", "Other", "inference.yml lists no steps.*--config"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(old, new, words, folder):
    with pytest.raises(ValueError, match=words):
        load_pictures(taking(CONFIG.replace(old, new).encode(), x=(-1, 3, 4, 6)), folder)


def test_a_config_in_another_encoding_is_refused(folder):
    with pytest.raises(ValueError, match="Save it as UTF-8"):
        load_pictures(taking(CONFIG.encode("gbk")), folder)


def test_in_place_of_a_config(folder, tmp_path_factory):
    model, fixed = taking(), taking(x=(2, 4, 6, 3))
    with pytest.raises(ValueError, match=r"no config.*--size, --mean and --std"):
        load_pictures(model, folder)
    (path := tmp_path_factory.mktemp("config") / "mine.yml").write_text(CONFIG, "utf-8")
    expected = filled([2, -1.2, -2], 4, 6)
    assert_close(load_pictures(model, folder, config=path)[0]["x"], expected)
    assert_close(load_pictures(model, folder, size=(4, 6), mean=0.5, std=0.25)[0]["x"], expected)
    (batch,) = load_pictures(fixed, folder, mean=[0.5] * 3, std=0.25)
    assert_close(batch["x"], expected.transpose(0, 2, 3, 1).repeat(2, 0))
    line = load_pictures(model, folder, config="ppocr-cls")[0]["x"]
    assert_close(line, np.pad(filled([-1, -0.6, 1], 48, 48), [(0, 0)] * 3 + [(0, 144)]))
    for options, words in [
        ({"config": "imagenett"}, "Did you mean 'imagenet'"),
        ({"mean": 127.5, "std": 127.5}, "Divide by 255"),
        ({"size": 8}, "mean .* is missing"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=words):
            load_pictures(model, folder, **options)


def test_a_letterbox_and_a_person(folder):
    shapes = {"image": (-1, 3, -1, -1), "im_shape": (-1, 2), "scale_factor": (-1, 2)}
    config = {"Preprocess": [{"type": "LetterBoxResize", "target_size": [18, 23]}]}
    (batch,) = load_pictures(taking(config, **shapes), folder)
    assert_same(batch["image"][0, 0, 0], [128] * 2 + [255] * 18 + [128] * 3)
    assert_same([batch["im_shape"], batch["scale_factor"]], [[[18, 18]], [[2, 2]]])
    config = {"Preprocess": [{"type": "TopDownEvalAffine", "trainsize": [9, 13]}]}
    (batch,) = load_pictures(taking(config), folder)
    assert_same(batch["x"][0, 0, :, 4], [0] * 2 + [255] * 9 + [0] * 2)


def test_paddledetection_before_version_2(folder):
    resize = {"type": "Resize", "target_size": 4, "max_size": 0, "image_shape": [4, 4]}
    config = {"Preprocess": [resize, {"type": "Normalize", "mean": 0.5, "std": 0.25}]}
    write(folder / "a.png", np.full((5, 9, 3), 51, np.uint8))
    (batch,) = load_pictures(taking(config, image=(-1, 3, 4, 4), im_size=(-1, 2)), folder)
    assert_close(batch["image"], filled([-1.2] * 3, 4, 4))
    assert_same(batch["im_size"], [[5, 9]])


def test_pictures_as_people_have_them(tmp_path):
    grey = blotches(6, 8)[..., 0]
    upright, turned, ink = Image.fromarray(grey), Image.Exif(), Image.new("RGBA", (8, 6))
    turned[0x0112] = 6
    ink.putalpha(Image.fromarray(255 - grey))
    (tmp_path / "子文件夹").mkdir()
    upright.save(tmp_path / "子文件夹" / "灰色.PNG")
    upright.convert("RGBA").save(tmp_path / "opaque.png")
    upright.convert("P").save(tmp_path / "palette.bmp")
    upright.rotate(90, expand=True).save(tmp_path / "turned.png", exif=turned)
    upright.save(tmp_path / "misnamed.jpg", "PNG")
    Image.fromarray(grey.astype("uint16") * 257).save(tmp_path / "deep.png")
    ink.save(tmp_path / "ink.png")
    (tmp_path / "notes.jpg").write_text("no picture")
    (tmp_path / "cut.png").write_bytes((tmp_path / "deep.png").read_bytes()[:60])
    (tmp_path / ".DS_Store").touch()
    with pytest.warns(UserWarning, match=r"no picture: \S*cut.png, \S*notes.jpg$"):
        batches = load_pictures(taking(AS_IT_IS), tmp_path)
    assert len(batches) == 7
    for batch in batches:
        assert_same(batch["x"], np.broadcast_to(grey, (1, 3, 6, 8)))


def test_it_reads_a_picture_when_it_is_asked_for(folder):
    write(folder / "b.png", blotches(5, 5))
    with no_warnings():
        batches = load_pictures(taking(AS_IT_IS), folder)
    write(folder / "b.png", blotches(7, 7))
    assert (len(batches), len(batches[1:]), batches[-1]["x"].shape) == (2, 1, (1, 3, 7, 7))


def test_arrays_serve_any_model(tmp_path):
    x, mask = np.arange(6.0).reshape(2, 3), np.ones(4)
    model = taking(b"PreProcess: [Unknown]", x=(-1, 3), mask=(-1, 4))
    np.savez(tmp_path / "a.npz", mask=mask, x=x, label=1)
    np.savez(tmp_path / "b.npz", x, mask)
    for batch in load_pictures(model, tmp_path):
        assert_same(batch["x"], x)
        assert (batch["mask"].shape, batch["mask"].dtype) == ((1, 4), "float32")
    for arrays, words in [
        ({"x": x}, "lacks the input 'mask'"),
        ({"x": x.T, "mask": mask}, r"shape \[3, 2\], but the model takes 'x'"),
        ({"x": x * np.nan, "mask": mask}, "finite numbers"),
    ]:
        np.savez(tmp_path / "a.npz", **arrays)
        with pytest.raises(ValueError, match=words):
            load_pictures(model, tmp_path / "a.npz")
    np.save(tmp_path / "c.npy", np.array([{}]))
    with pytest.warns(UserWarning, match="no plain arrays"), pytest.raises(ValueError):
        load_pictures(model, tmp_path / "c.npy")


def test_what_pictures_cannot_feed(folder, tmp_path_factory):
    with pytest.raises(ValueError, match=r"'ids' of shape .*numpy\.savez"):
        load_pictures(taking(AS_IT_IS, ids=(-1, 8)), folder)
    with pytest.raises(ValueError, match="holds no picture"):
        load_pictures(taking(AS_IT_IS), tmp_path_factory.mktemp("empty"))


def test_the_package_imports_without_the_extra():
    code = "import sys; sys.modules['cv2'] = sys.modules['yaml'] = None; import paddle_qat.__main__"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
