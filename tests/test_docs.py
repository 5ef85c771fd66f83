"""The code in the docs runs."""

import doctest
import re
from pathlib import Path

import paddle
import pytest

import paddle_qat
from paddle_qat import preprocess, quantizers, wrappers

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["training.md", "targets.md", "plugins.md", "transformers.md"])
def test_the_first_example_of_a_page(page, tmp_path, monkeypatch):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.py").write_text(code)  # Tracing needs the source of its classes.
    names = {"__name__": "page"}
    exec(compile(code, str(tmp_path / "page.py"), "exec"), names)
    assert paddle_qat.summary(names["model"]).to_dict()["sites"]


@pytest.mark.parametrize(
    "name",
    [
        "Quantizer",
        "Binary",
        "DSQ",
        "DoReFa",
        "PACT",
        "Rule",
        "quantize",
        "Quantizable",
        "calibrate",
    ],
)
def test_docstring_examples(name):
    names = {"paddle": paddle, "paddle_qat": paddle_qat}
    for module in (paddle_qat, quantizers, preprocess):
        names |= {key: getattr(module, key) for key in module.__all__}
    test = doctest.DocTestParser().get_doctest(names[name].__doc__, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted and not failed


def test_the_api_page_has_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text()
    names = [*paddle_qat.__all__, *quantizers.__all__, *preprocess.__all__, *wrappers.__all__]
    assert [name for name in names if name not in page and "QuantizedConv" not in name] == []
