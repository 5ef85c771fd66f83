import json
import sys
from html.parser import HTMLParser

import paddle
import pytest
from paddle import nn

import paddle_qat

NAME = '<script>alert("&")</script>$\\frac$层'


@pytest.fixture(scope="module")
def summary():
    model, x = nn.Sequential((NAME, nn.Linear(6, 3))), paddle.randn([16, 6])
    paddle_qat.calibrate(paddle_qat.quantize(model, weight_bits=3), [x])
    return paddle_qat.summary(model, [x])


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for key, value in attributes if key in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)


def test_json_goes_into_a_new_folder(summary, tmp_path):
    summary.save(tmp_path / "new" / "report.json")
    assert json.loads((tmp_path / "new" / "report.json").read_text()) == summary.to_dict()


def test_the_page_is_self_contained_and_names_stay_text(summary, tmp_path):
    summary.save(tmp_path / "report.html")
    assert [path.name for path in tmp_path.iterdir()] == ["report.html"]
    for source in ((tmp_path / "report.html").read_text("utf-8"), summary._repr_html_()):
        page = Page(source)
        assert "script" not in page.tags
        assert {NAME, "Advice", "Harm, worst first", "Cost"} <= set(page.texts)
        assert [link[:18] for link in page.links] == ["data:image/svg+xml"] * 2


def test_without_matplotlib_the_fix_is_named_and_the_old_file_kept(summary, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    path = tmp_path / "report.html"
    path.write_text("earlier")
    with pytest.raises(ImportError, match=r"pip install.*\[report\]"):
        summary.save(path)
    assert path.read_text() == "earlier"
    assert "pip install matplotlib" in summary._repr_html_()
    assert "Cost" in summary._repr_html_()


def test_a_report_without_batches_has_a_page(tmp_path):
    paddle_qat.summary(nn.Linear(2, 2)).save(tmp_path / "report.html")
    assert "quantize was not called on it" in (tmp_path / "report.html").read_text("utf-8")


def test_bad_paths(summary, tmp_path):
    with pytest.raises(ValueError, match=r"\.json or \.html"):
        summary.save(tmp_path / "report.pdf")
    (tmp_path / "folder.json").mkdir()
    with pytest.raises(IsADirectoryError, match="Name a file"):
        summary.save(tmp_path / "folder.json")
