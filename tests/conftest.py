import gc
import os
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import paddle
import pytest
from hypothesis import settings
from versions import let_modes_chain

from paddle_qat import _kernels
from paddle_qat._kernels import fused, plain
from paddle_qat._paddle import places

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


let_modes_chain()


def pytest_collection_finish():
    # Or each collection of garbage would walk through all that Paddle and the tests have loaded.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    paddle.seed(0)
    np.random.seed(0)


@pytest.fixture(autouse=True)
def no_complaint_from_onnx_ir(caplog):
    """It logs, where users would see it, what it finds wrong with a graph."""
    yield
    records = caplog.get_records("call")
    assert [each.getMessage() for each in records if each.name.startswith("onnx_ir")] == []


@pytest.fixture(params=["fused", "plain"])
def kernel(request, monkeypatch):
    backend = {"fused": fused, "plain": plain}[request.param]
    monkeypatch.setattr(_kernels, "_cpu_backend", lambda: backend)
    return backend


@pytest.fixture
def as_on_a_device(monkeypatch):
    monkeypatch.setattr(places, "is_on_cpu", lambda x: False)


@pytest.fixture(params=["fused", "plain", "device"])
def every_way(request, monkeypatch):
    """Like ``kernel``, and also the plain ops that a GPU would run."""
    backend = fused if request.param == "fused" else plain
    monkeypatch.setattr(_kernels, "_cpu_backend", lambda: backend)
    if request.param == "device":
        request.getfixturevalue("as_on_a_device")
    return backend


@pytest.fixture
def data_folder():
    def find(name):
        root = os.environ.get("PADDLE_QAT_DATA", Path(__file__).parents[2] / "shared" / "data")
        if not (Path(root) / name).is_dir():
            pytest.skip(f"set PADDLE_QAT_DATA to a folder that holds {name}/")
        return Path(root) / name

    return find
