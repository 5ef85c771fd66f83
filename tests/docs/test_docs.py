"""The code in the docs runs."""

import doctest
import inspect
import re
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from helpers import conv
from paddle import nn

import paddle_qat
from paddle_qat import preprocess, quantizers, slim, wrappers

ROOT = Path(__file__).parents[2]


def download_a_model_and_pictures():
    image = pytest.importorskip("PIL.Image")
    spec = [paddle.static.InputSpec([None, 3, 8, 8], name="image")]
    layers = conv(3, 8), nn.ReLU(), nn.Flatten(), nn.Linear(512, 5), nn.Softmax()
    paddle.jit.save(nn.Sequential(*layers), "my_model/inference", spec)
    steps = "[{ResizeImage: {size: 8}}, {NormalizeImage: {scale: 1./255.}}, {ToCHWImage: null}]"
    Path("my_model/inference.yml").write_text(f"PreProcess: {{transform_ops: {steps}}}")
    Path("my_pictures").mkdir()
    for index, pixels in enumerate(np.random.randint(0, 256, (8, 12, 12, 3), np.uint8)):
        image.fromarray(pixels).save(f"my_pictures/{index}.png")


@pytest.mark.parametrize(
    "page",
    ["downloaded.md", "training.md", "plugins.md", "transformers.md", "migration.md"],
)
def test_the_first_example_of_a_page(page, tmp_path, monkeypatch):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)[
        1
    ]
    monkeypatch.chdir(tmp_path)
    if page == "downloaded.md":
        download_a_model_and_pictures()
    (tmp_path / "page.py").write_text(code)  # Tracing needs the source of its classes.
    names = {"__name__": "page"}
    exec(compile(code, str(tmp_path / "page.py"), "exec"), names)
    assert paddle_qat.summary(names["model"]).to_dict()["sites"]


PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (paddle_qat, quantizers, preprocess, wrappers, slim)
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}


@pytest.mark.parametrize("name", PUBLIC)
def test_each_public_name_has_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(slim._config, "installed", {})
    names = {"paddle": paddle, "paddle_qat": paddle_qat}
    names |= {key.rpartition(".")[2]: value for key, value in PUBLIC.items()}
    test = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, 0)
    try:
        failed, attempted = doctest.DocTestRunner().run(test)
    finally:
        for module in [module for module in sys.modules if module.startswith("paddleslim")]:
            del sys.modules[module]
    assert attempted and not failed


def test_the_api_page_has_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text()
    assert sorted(re.findall(r"^::: (.*)", page, re.MULTILINE)) == sorted(PUBLIC)


def test_the_chinese_guide_has_the_code_of_the_english_one():
    pages = [
        (ROOT / "docs" / name).read_text("utf-8") for name in ("training.md", "training.zh-CN.md")
    ]
    english, chinese = (re.findall(r"```.*?```", page, re.DOTALL) for page in pages)
    assert english == chinese != []
