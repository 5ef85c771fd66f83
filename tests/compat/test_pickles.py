"""A pickle of any release opens, and none ties down a private name."""

import gzip
import io
import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import paddle
import pickled_models
import pytest
from helpers import relative_error
from versions import needs_pickling

import paddle_qat
from paddle_qat._compat import old_pickles

TESTS = Path(__file__).parents[1]
RELEASES = {
    path.name.split(".")[0]: path for path in sorted(TESTS.glob("checkpoints/models_*.pickle.gz"))
}
STORED = {
    f"{release}, {name}": each
    for release, path in RELEASES.items()
    for name, each in pickle.loads(gzip.decompress(path.read_bytes())).items()
}

pytestmark = [needs_pickling, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.fixture(scope="module")
def present():
    return {name: pickled_models.used(name) for name in pickled_models.MODELS}


@pytest.mark.parametrize("name", STORED)
def test_a_releases_model_computes_what_it_did_and_goes_on(name):
    stored = STORED[name]
    model, x = pickle.loads(stored["model"]), paddle.to_tensor(stored["input"])
    # On another processor, a value near a tie may round the other way.
    assert relative_error(model(x), stored["output"]) < 0.01
    assert relative_error(pickle.loads(pickle.dumps(model))(x), model(x)) == 0
    assert paddle_qat.summary(paddle_qat.calibrate(model, [x])).to_dict()["sites"]
    model.train()(x).square().sum().backward()
    assert any(p.grad is not None and p.grad.numpy().any() for p in model.parameters())


def test_a_pickle_names_one_private_module(present):
    named = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}:{name}")
            return super().find_class(module, name)

    for each in present.values():
        Reader(io.BytesIO(each["model"])).load()
    private = {name for name in named if re.match(r"paddle_qat[\w.]*\._", name)}
    assert len(private) > 50
    assert {name for name in private if not name.startswith("paddle_qat._compat.pickles:")} == set()


def test_no_old_name_has_come_to_mean_something_else():
    for module, names in old_pickles.MODULES.items():
        for name in names.split():
            assert vars(sys.modules[f"paddle_qat.{module}"])[name] is old_pickles.successor(name)


def test_a_name_of_a_later_release_asks_for_an_upgrade():
    with pytest.raises(AttributeError, match="Later"):
        pickle.loads(b"cpaddle_qat._compat.pickles\nLater\n.")


OPEN_ALL = """
import pickle, sys, numpy, paddle, paddle_qat
assert paddle_qat._core.site.TensorSite
for name, each in pickle.load(open(sys.argv[1], "rb")).items():
    y = pickle.loads(each["model"])(paddle.to_tensor(each["input"])).numpy()
    assert numpy.linalg.norm(y - each["output"]) < 0.01 * numpy.linalg.norm(y), name
"""


def test_pickles_open_after_private_names_have_changed(present, tmp_path):
    copy = tmp_path / "paddle_qat"
    shutil.copytree(Path(paddle_qat.__file__).parent, copy, ignore=lambda *_: ["__pycache__"])
    (copy / "_runtime").rename(copy / "_core")
    (copy / "quantizers" / "_ranges.py").rename(copy / "quantizers" / "_ends.py")
    renames = {
        r"(?<=\.)_runtime\b": "_core",
        r"(?<=\.)_ranges(?= import)|(?<=[ ,])_ranges(?=,)": "_ends",
        r"\b_ranges(?=\.[A-Z])": "_ends",
        r'(?<!")\bSite\b': "TensorSite",
        r'(?<!")\b_blank\b': "_new_wrapper",
    }
    for path in copy.rglob("*.py"):
        text = path.read_text("utf-8")
        for old, new in renames.items() if path.name != "old_pickles.py" else ():
            text = re.sub(old, new, text)
        path.write_text(text, "utf-8")
    (tmp_path / "all.pickle").write_bytes(pickle.dumps(present | STORED))
    result = subprocess.run(
        [sys.executable, "-c", OPEN_ALL, "all.pickle"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(TESTS), "PADDLE_QAT_KERNEL": "plain"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
