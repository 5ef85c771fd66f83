"""Paddle Inference runs a Conv1D as a 2-D convolution on integers."""

import gzip
import pickle
from pathlib import Path

import paddle
import pytest
from helpers import Net, calibrate_plainly, no_warnings, relative_error
from paddle import nn
from paddle.base.proto import framework_pb2
from paddle.nn import functional as F
from paddle.static import InputSpec
from released_models import sequence_network
from runtimes import run_file
from versions import needs_pickling

import paddle_qat

STORED = Path(__file__).parents[1] / "checkpoints" / "paddle_2_conv1d.pickle.gz"


def residual_network(layout):
    def forward(m, x):
        x = F.relu(m.norm(m.a(x)))
        return m.d(F.relu(m.c(F.hardswish(m.b(x))) + x))

    return Net(
        forward,
        a=nn.Conv1D(8, 16, 5, 2, data_format=layout),
        norm=nn.BatchNorm1D(16, data_format=layout),
        b=nn.Conv1D(16, 16, 3, padding=2, dilation=2, data_format=layout),
        c=nn.Conv1D(16, 16, 3, padding=1, groups=16, data_format=layout),
        d=nn.Conv1D(16, 4, 1, data_format=layout),
    ).eval()


@pytest.mark.parametrize(("layout", "shape"), [("NCL", [None, 8, None]), ("NLC", [None, None, 8])])
def test_it_runs_on_integers_without_reshapes_between_layers(layout, shape, tmp_path):
    model, x = residual_network(layout), paddle.randn([size or 24 for size in shape])
    expected = model(x)
    calibrate_plainly(paddle_qat.quantize(model, x, target="paddle"), [x])
    with no_warnings():
        result = paddle_qat.export(model, tmp_path / "m", [InputSpec(shape, name="x")], inputs=x)
    assert result.integer_layers == [*"abcd"]
    gap = relative_error(run_file("paddle", tmp_path / "m", [x]), model(x))
    assert gap < 1.5 * relative_error(expected, model(x))
    ops = framework_pb2.ProgramDesc.FromString(result.files[0].read_bytes()).blocks[0].ops
    assert sorted(op.type for op in ops if "squeeze" in op.type) == ["squeeze2", "unsqueeze2"]


@needs_pickling
def test_revision_2_opens_and_gains_its_new_sites_in_calibrate(tmp_path):
    old = pickle.loads(gzip.decompress(STORED.read_bytes()))
    x = paddle.to_tensor(old["input"])
    fresh = paddle_qat.quantize(sequence_network(), x, target="paddle")
    result = paddle_qat.load_state_dict(fresh, old["state"])
    assert result.ignored == result.missing == []
    for model, noise in ((pickle.loads(old["model"]), 1e-5), (fresh, 0.03)):  # Of even levels.
        with no_warnings():
            assert relative_error(model(x), old["output"]) < noise
        assert paddle_qat.export(model, tmp_path / "m", [x]).float_layers == ["0", "2"]
    calibrate_plainly(fresh, [x])
    assert paddle_qat.export(fresh, tmp_path / "m", [x]).float_layers == []
