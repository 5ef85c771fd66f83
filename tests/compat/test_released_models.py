"""Pickled models and checkpoints that releases saved."""

import gzip
import pickle
from pathlib import Path

import paddle
import pytest
from helpers import assert_close, relative_error
from paddle import nn
from released_models import EveryPlacement
from versions import needs_pickling

import paddle_qat
from paddle_qat import Rule
from paddle_qat.preprocess import PACT

STORED = Path(__file__).parents[1] / "checkpoints" / "release_7b27521"

pytestmark = needs_pickling


@pytest.fixture
def stored():
    return pickle.loads(STORED.with_suffix(".pickle").read_bytes())


def test_the_pickle_computes_what_it_did_and_goes_on(stored, kernel, tmp_path):
    model, x = stored["model"], paddle.to_tensor(stored["input"])
    assert_close(model(x), stored["output"], atol=1e-5)
    assert paddle_qat.export(model, tmp_path / "m.onnx", [x]).relative_difference < 0.02
    assert paddle_qat.summary(model, [x]).to_dict()["sites"]
    model.train()(x).sum().backward()
    assert model[0].weight.grad.numpy().any()
    batches = [paddle.randn(x.shape) * 3 for _ in range(8)]  # Its ranges are too narrow for these.
    assert paddle_qat.finetune(model, batches, steps=2).error < 1


def test_the_checkpoint_opens_whole(stored):
    model = nn.Sequential(
        *(nn.Conv2D(2, 4, 3), nn.BatchNorm2D(4), nn.ReLU()),
        paddle.vision.models.resnet.BasicBlock(4, 4),
        *(nn.Flatten(2), nn.TransformerEncoderLayer(4, 2, 4, 0.0), nn.Flatten(), nn.Linear(16, 3)),
    )
    x = paddle.to_tensor(stored["input"])
    rules = [
        Rule("3", weight_bits=4, activation_bits=4),
        Rule("7", act_preprocess_layer=PACT(2.0)),
        Rule("5.self_attn.query", activation_bits=8),
    ]
    paddle_qat.quantize(model, x, quant_delay=2, freeze_bn_delay=9, rules=rules)
    result = paddle_qat.load_state_dict(model, STORED.with_suffix(".pdparams"))
    assert result.ignored == result.missing == []
    assert_close(model.eval()(x), stored["output"], atol=1e-5)


@pytest.mark.parametrize("target", ["onnxruntime", "openvino", "tensorrt", "paddle"])
def test_a_targets_first_placement_opens_and_computes_what_it_did(target, tmp_path):
    stored = STORED.with_name("release_47512ce.pickle.gz").read_bytes()
    old = pickle.loads(gzip.decompress(stored))[target]
    x, fresh = paddle.to_tensor(old["input"]), EveryPlacement()
    result = paddle_qat.load_state_dict(paddle_qat.quantize(fresh, x, target=target), old["state"])
    assert result.ignored == result.missing == []
    for model in (pickle.loads(old["model"]), fresh):
        # The sites of Paddle's target have become signed, so they round differently.
        assert relative_error(model.eval()(x), old["output"]) < (
            0.03 if target == "paddle" else 0.01
        )
        path = tmp_path / ("m" if target == "paddle" else "m.onnx")
        assert paddle_qat.export(model, path, [x]).relative_difference < 0.05
        model.train()(x).sum().backward()
        assert model.stem.weight.grad.numpy().any()
