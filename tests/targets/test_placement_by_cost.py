"""Regions in which ONNX Runtime's float kernels are faster stay float."""

import gzip
import itertools
import pickle
from pathlib import Path

import numpy as np
import onnx
import paddle
import pytest
from helpers import Net, assert_close, calibrate_plainly, no_warnings, relative_error
from paddle import nn
from paddle.nn import functional as F
from paddle.static import InputSpec
from released_models import narrow_network
from runtimes import run_file
from versions import needs_pickling

import paddle_qat
from paddle_qat import Rule
from paddle_qat._export.onnx.files import optimized_graph
from paddle_qat._planning import regions
from paddle_qat._runtime.modes import sites_of
from paddle_qat.preprocess import PACT

STORED = Path(__file__).parents[1] / "checkpoints" / "onnxruntime_1_narrow.pickle.gz"
LARGE, SMALL, SPEC = [1, 3, 128, 128], [2, 3, 12, 12], [InputSpec([None, 3, None, None], name="x")]
NARROW, WIDE = ["stem", "depthwise", "gate", "expand"], ["spatial", "wide", "head"]


def narrow_then_wide():
    def forward(self, x):
        x = F.hardswish(self.depthwise(F.hardswish(self.norm(self.stem(x))) * 0.8 + 0.1))
        x = x * F.hardsigmoid(self.gate(F.adaptive_avg_pool2d(x, 1)))
        x = F.relu(self.spatial(F.max_pool2d(F.relu(self.expand(x)), 4)))
        return self.head(F.hardswish(self.wide(x)))

    return Net(
        forward,
        stem=nn.Conv2D(3, 8, 3, 2, 1),
        norm=nn.BatchNorm2D(8),
        depthwise=nn.Conv2D(8, 8, 5, padding=2, groups=8),
        gate=nn.Conv2D(8, 8, 1),
        expand=nn.Conv2D(8, 24, 1),
        spatial=nn.Conv2D(24, 96, 3, padding=1),
        wide=nn.Conv2D(96, 96, 3, padding=1),
        head=nn.Conv2D(96, 64, 1),
    ).eval()


def placed(model=None, shape=LARGE, **options):
    options = {"target": "onnxruntime"} | options
    return paddle_qat.quantize(model or narrow_then_wide(), paddle.randn(shape), **options)


def in_float(model):
    return {str(site.info) for site in sites_of(model) if not site.is_on}


def test_narrow_layers_run_in_float_on_integer_weights(tmp_path):
    model, x = placed(), paddle.randn(SMALL)
    with no_warnings():
        paddle_qat.calibrate(model, [paddle.randn([2, 3, 32, 32]) for _ in range(2)])
        result = paddle_qat.export(model, tmp_path / "m.onnx", SPEC, inputs=x)
    assert (result.float_layers, result.integer_layers) == (NARROW, WIDE)
    assert relative_error(run_file("onnxruntime", result.files[0], [x]), model(x)) < 0.01
    kernels = [x for x in onnx.load(result.files[0]).graph.initializer if len(x.dims) == 4]
    assert [x.data_type for x in kernels if np.prod(x.dims[1:]) > 1 < x.dims[0]] == [3] * 7

    ops = [node.op_type for node in optimized_graph(result.files[0]).all_nodes()]
    assert (ops.count("QuantizeLinear"), ops.count("DequantizeLinear")) == (1, 1)
    assert "Cast" not in ops and "Sub" not in ops
    assert "float is faster" in str(result) and "activation_bits=8" in str(result)
    skipped = paddle_qat.summary(model).to_dict()["skipped"]
    assert any(row["layer"] == "depthwise" and "is faster" in row["reason"] for row in skipped)


def test_a_file_that_is_all_float_has_the_ops_of_the_float_file(tmp_path):
    model, x = narrow_network(), paddle.randn(SMALL)
    own = paddle_qat.export(model, tmp_path / "float.onnx", SPEC, inputs=x)
    result = paddle_qat.export(placed(model), tmp_path / "m.onnx", SPEC, inputs=x)
    ops = ([n.op_type for n in optimized_graph(r.files[0]).all_nodes()] for r in (own, result))
    assert next(ops) == next(ops)
    assert result.integer_layers == [] and result.speed is not None
    assert 0 < result.quantization_error < 0.05


def test_it_trains_and_finetunes():
    model = placed().train()
    before = in_float(model)
    model(paddle.randn(SMALL)).square().mean().backward()
    assert model.stem.weight.grad.numpy().any()
    with no_warnings():
        paddle_qat.finetune(model, [paddle.randn(SMALL) for _ in range(8)], steps=2)
    assert in_float(model) == before != set()


@pytest.mark.parametrize(
    "options",
    [
        {"rules": [Rule("*", activation_bits=8)]},
        {"activation_bits": 4},
        {"act_preprocess_layer": PACT},
        {"recipe": "paddle"},
        {"target": "openvino"},
        {"shape": SMALL},  # It would save too little to judge by.
    ],
    ids=str,
)
def test_what_the_user_asks_for_is_rounded(options):
    assert in_float(placed(**options)) == set()


def test_a_rule_puts_one_layer_on_integers(tmp_path):
    model, x = placed(rules=[Rule("depthwise", activation_bits=8)]), paddle.randn(SMALL)
    result = paddle_qat.export(calibrate_plainly(model, [x]), tmp_path / "m.onnx", SPEC, inputs=x)
    assert "depthwise" in result.integer_layers and "stem" in result.float_layers


def test_the_examples_batch_size_changes_nothing():
    assert in_float(placed(shape=[5, *LARGE[1:]])) == in_float(placed())


def test_the_input_of_a_convolution_with_one_channel_is_not_rounded():
    assert len(in_float(placed(paddle.vision.models.LeNet(), [1, 1, 28, 28]))) == 1


@pytest.mark.parametrize("shapes", [(LARGE, SMALL), (SMALL, LARGE)], ids=["to small", "to large"])
@pytest.mark.parametrize("load", [paddle_qat.load_state_dict, nn.Layer.set_state_dict])
def test_a_checkpoint_brings_its_placement(shapes, load):
    (saved, model), x = (placed(shape=shape) for shape in shapes), paddle.randn(SMALL)
    with no_warnings():
        load(model, calibrate_plainly(saved, [x]).state_dict())
    assert in_float(model) == in_float(saved)
    np.testing.assert_array_equal(model(x), saved(x))


def test_a_rule_overrides_a_checkpoint_too():
    model = placed(rules=[Rule("*", activation_bits=8)])
    assert paddle_qat.load_state_dict(model, placed().state_dict()).ignored == []
    assert in_float(model) == set()


def test_a_float_checkpoint_leaves_the_placement():
    model = placed()
    before = in_float(model)
    paddle_qat.load_state_dict(model, narrow_then_wide().state_dict())
    assert in_float(model) == before


@needs_pickling
def test_revision_1_opens_and_computes_what_it_did(tmp_path):
    old, fresh = pickle.loads(gzip.decompress(STORED.read_bytes())), placed(narrow_network())
    x = paddle.to_tensor(old["input"])
    assert in_float(fresh)
    result = paddle_qat.load_state_dict(fresh, old["state"])
    assert result.ignored == result.missing == []
    for model in (fresh, pickle.loads(old["model"])):
        assert_close(model.eval()(x), old["output"], atol=1e-5)
        assert paddle_qat.export(model, tmp_path / "m.onnx", [x]).float_layers == []


@pytest.mark.parametrize("activation", ["swish", "sigmoid", "tanh"])
def test_a_batch_norm_with_its_own_activation_leaves_the_layer_on_integers(activation, tmp_path):
    def build():
        paddle.seed(0)
        norm = nn.BatchNorm(8, act=activation)
        return nn.Sequential(nn.Conv2D(3, 8, 3), norm, nn.Conv2D(8, 8, 1))

    model, x = placed(build(), SMALL), paddle.randn(SMALL)
    assert relative_error(model(x), build()(x)) < 0.05  # In training mode.
    paddle_qat.calibrate(model.eval(), [x])
    result = paddle_qat.export(model, tmp_path / "m.onnx", SPEC, inputs=x)
    assert result.float_layers == [] and result.error < 0.01 and result.quantization_error < 0.05

    # Revision 1 had no site there.
    state = {key: x.numpy() for key, x in model.state_dict().items() if "_inner" not in key}
    state |= {key: np.array([1.0, 1.0]) for key in state if key.endswith(".runtime")}
    assert paddle_qat.load_state_dict(model, state).missing == []
    assert paddle_qat.export(model, tmp_path / "m.onnx", SPEC, inputs=x).float_layers == ["0"]


def test_the_cut_is_the_cheapest_of_all_choices(monkeypatch):
    found, cut = [], regions.Regions._cut

    def watched(self, chosen):
        found.extend((dict(self._edges), cut(self, chosen)))
        return found[-1]

    monkeypatch.setattr(regions.Regions, "_cut", watched)
    placed()
    edges, chosen = found
    free = sorted({region for pair in edges for region in pair if region >= 0})

    def time(off):
        off = {*off, regions._FLOAT}
        return sum(round(each) for (a, b), each in edges.items() if a not in off and b in off)

    choices = (x for count in range(len(free) + 1) for x in itertools.combinations(free, count))
    assert min(edges.values()) >= 0 and time(chosen) == min(map(time, choices))
