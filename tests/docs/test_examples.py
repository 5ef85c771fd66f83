import gzip
import re

import lenet_mnist
import numpy as np
import pytest
import resnet18_imagenet
from helpers import assert_close, assert_same
from PIL import Image


def figure(text, name):
    return float(re.search(rf"^{name}: (\d+\.\d\d)", text, re.MULTILINE)[1])


@pytest.mark.slow
def test_lenet_without_arguments(capsys):
    lenet_mnist.main([])
    text = capsys.readouterr().out
    assert figure(text, "quantized accuracy") >= 94
    assert abs(figure(text, "exported accuracy") - figure(text, "quantized accuracy")) <= 0.2
    assert "kernel: fused" in text
    assert "integer kernels: 4 of 5 layers\nfloat kernels: features.0\n" in text


def test_lenet_with_its_flags(capsys, tmp_path):
    flags = ["--bits", "4", "--epochs", "3", "--qat-epochs", "1", "--seed", "1", "--pact"]
    flags += ["--custom-quantizer", "--output", str(tmp_path / "m.onnx")]
    lenet_mnist.main([*flags, "--report", str(tmp_path / "report.json")])
    text = capsys.readouterr().out
    assert figure(text, "exported accuracy") >= 85
    assert "not integer" not in text
    assert "integer kernels: 3 of 5" in text  # A custom quantizer's convolutions keep a float bias.
    assert sorted(file.name for file in tmp_path.iterdir()) == ["m.onnx", "report.json"]


def test_the_real_idx_files(data_folder):
    training, held_out = lenet_mnist.full_digits(data_folder("mnist"))
    assert (training.images.shape, len(held_out.labels)) == ((60000, 1, 28, 28), 10000)
    assert_same(training.labels[:5], [5, 0, 4, 1, 9])


PIXELS = np.arange(3 * 784).reshape(3, 28, 28).astype("uint8")


def write_idx(folder, mark="-", suffix="", pack=bytes):
    for split in ("train", "t10k"):
        for kind, array in (("images", PIXELS), ("labels", np.uint8([7, 0, 9]))):
            header = np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes()
            path = folder / f"{split}-{kind}{mark}idx{array.ndim}-ubyte{suffix}"
            path.write_bytes(pack(header + array.tobytes()))


@pytest.mark.parametrize("mark", ["-", "."])
@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress), (".gz", bytes)])
def test_idx_spellings(tmp_path, mark, suffix, pack):
    write_idx(tmp_path, mark, suffix, pack)
    digits = lenet_mnist.full_digits(tmp_path)[1]
    assert_close(digits.images[:, 0] * 255, PIXELS, atol=1e-4)
    assert_same(digits.labels, [7, 0, 9])


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("keep", [None, 0, 10, -9])
def test_a_missing_or_truncated_file_is_named(tmp_path, pack, keep):
    write_idx(tmp_path, pack=pack)
    path = tmp_path / "t10k-images-idx3-ubyte"
    path.unlink() if keep is None else path.write_bytes(path.read_bytes()[:keep])
    words = (
        "has no t10k-images-idx3-ubyte" if keep is None else "t10k-images-idx3-ubyte is truncated"
    )
    with pytest.raises(SystemExit, match=words):
        lenet_mnist.main(["--data-dir", str(tmp_path)])


def test_photographs_of_any_size_and_mode(tmp_path):
    Image.new("RGBA", (300, 100), (128, 128, 128, 255)).save(tmp_path / "3.PNG")
    Image.fromarray(np.full((50, 60), 128 * 256, "uint16")).save(tmp_path / "41.png")
    (tmp_path / "._3.png").write_bytes(b"metadata")
    images, labels = resnet18_imagenet.load_photographs(tmp_path)
    grey = (128 / 255 - resnet18_imagenet.MEAN) / resnet18_imagenet.DEVIATION
    assert_close(images, np.broadcast_to(grey[:, None, None], (2, 3, 224, 224)))
    assert_same(labels, [3, 41])
    (tmp_path / "cut.jpg").write_bytes(b"\xff\xd8")
    with pytest.raises(SystemExit, match=r"cut\.jpg cannot be read"):
        resnet18_imagenet.main([str(tmp_path)])
