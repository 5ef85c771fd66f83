"""Export of the other grids, granularities and layers."""

import numpy as np
import onnx
import paddle
import pytest
from helpers import Net, images
from paddle import nn
from paddle.static import InputSpec
from test_export import assert_ships, calibrated, small_cnn, with_biases

import paddle_qat
from paddle_qat.quantizers import (
    DSQ,
    AqtGrid,
    Binary,
    DoReFa,
    FloatGrid,
    GetBounds,
    IntGrid,
    Learned,
    MinMax,
    Quantizer,
)

QUANTIZERS = {
    "DSQ": (DSQ, DSQ),
    "DoReFa": (DoReFa, DoReFa),
    "Binary": (Binary, None),
    "AQT": (Quantizer(AqtGrid(4), MinMax(), True), Quantizer(AqtGrid(4), GetBounds())),
    "half shift": (Quantizer(AqtGrid(2, "half_shift"), MinMax()), None),
    "positive": (None, Quantizer(AqtGrid(4, "positive"), GetBounds())),
    "FP8": (Quantizer(FloatGrid.e4m3(True), MinMax(), True), Quantizer(FloatGrid.e5m2())),
    "small floats": (Quantizer(FloatGrid(-4, 1, 2, True), MinMax()), None),
    "groups": (Quantizer(IntGrid(4), Learned(), group_size=4), None),
}


@pytest.fixture(params=["model.onnx", "model"])
def path(request, tmp_path):
    return tmp_path / request.param


@pytest.mark.parametrize("name", QUANTIZERS)
def test_other_quantizers(path, name):
    x, (weights, activations) = images(32), QUANTIZERS[name]
    slots = {"weight_quantize_layer": weights, "act_quantize_layer": activations}
    result = assert_ships(
        calibrated(small_cnn(), x, weight_bits=4, activation_bits=4, **slots), path, x
    )
    assert ("the weight of '0'" in result.float_sites) == (name in ("DSQ", "small floats"))


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("FP8", 0.27),
        ("groups", 0.39),
        ("Binary", 0.14),
    ],
)
def test_their_weights_are_small(tmp_path, name, size):
    model = paddle_qat.quantize(
        nn.Linear(512, 256), weight_quantize_layer=QUANTIZERS[name][0], activation_bits=None
    )
    result = paddle_qat.export(model, tmp_path / "model.onnx", [InputSpec([None, 512])])
    assert result.size < size * result.float_size


def test_aqt_mode_and_reduced_precision(path):
    x = paddle.randn([32, 6])
    model = calibrated(
        with_biases(nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.Softmax())),
        x,
        weight_quantize_layer=Quantizer(AqtGrid(4), MinMax(), True, mode="aqt"),
        act_quantize_layer=Quantizer(AqtGrid(4), GetBounds(), True),
    )
    paddle_qat.reduce_precision(model, FloatGrid(-20, 20, 12), FloatGrid(-20, 20, 14))
    assert_ships(model, path, x, [InputSpec([None, 6])])


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.Sequential(nn.Conv1D(4, 4, 3), nn.ReLU(), nn.Conv1DTranspose(4, 2, 3)), [4, 9]),
        (lambda: nn.Sequential(nn.Conv3D(4, 4, 2), nn.ReLU(), nn.Conv3D(4, 2, 2)), [4, 4, 4, 4]),
        (lambda: Net(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(4, 6, 2, "bidirect")), [5, 4]),
        (lambda: Net(lambda m, x: m.cell(x, m.cell(x)[1])[0], cell=nn.GRUCell(4, 6)), [4]),
    ],
    ids=["1-D", "3-D", "LSTM", "GRUCell"],
)
def test_other_layers(path, build, shape):
    x = paddle.randn([16, *shape])
    model = calibrated(with_biases(build()), x, weight_bits=4, activation_bits=4)
    assert assert_ships(model, path, x, [InputSpec([None, *shape])]).float_sites == {}


@pytest.mark.parametrize("recipe", ["default", "transformer"])
def test_a_language_model_stores_its_tied_table_once(path, recipe):
    model = Net(
        lambda m, ids: m.table.attend(m.block(m.table(ids))),
        table=nn.Embedding(12000, 64),
        block=nn.TransformerEncoderLayer(64, 2, 64),
    )
    ids = paddle.randint(0, 12000, [8, 5])
    rules = [paddle_qat.Rule(nn.MultiHeadAttention, activation_bits=5)]
    calibrated(model, ids, recipe=recipe, activation_bits=5, rules=rules)
    result = assert_ships(model, path, ids, [InputSpec([None, None], "int64")])
    if path.suffix:
        tables = [t for t in onnx.load(path).graph.initializer if np.prod(t.dims) == 12000 * 64]
        assert len(tables) == 1
        assert result.size < 0.32 * result.float_size
