"""A target is checked when it is given, and stays with the model."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import paddle
import pytest
from helpers import (
    assert_same,
    assert_state,
    images,
    relative_error,
    state_of,
    structure_of,
)
from target_models import Gated, aimed

import paddle_qat
from paddle_qat import Rule
from paddle_qat._config.targets import TARGETS
from paddle_qat.quantizers import IntGrid, MinMax, Quantizer

PER_TOKEN = Quantizer(IntGrid(8), MinMax(), per_token=True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"target": "onnx"}, "target must be.*'onnxruntime'"),
        ({"example_inputs": None}, "needs example_inputs"),
        ({"recipe": "transformer", "target": "openvino"}, "Choose one of 'default', 'paddle'"),
        ({"activation_bits": 16}, "activation_bits from 2 to 8"),
        ({"rules": [Rule("last", weight_bits=12)]}, "12 bits on.*'last'.*from 1 to 8"),
        ({"act_quantize_layer": PER_TOKEN}, "cannot run the quantizer"),
    ],
)
def test_what_the_target_cannot_run_is_refused(options, words):
    model, x = Gated().eval(), images()
    state, structure, expected = state_of(model), structure_of(model), model(x)
    with pytest.raises(ValueError, match=words):
        paddle_qat.quantize(model, **({"example_inputs": x, "target": "onnxruntime"} | options))
    assert_state(model, state)
    assert structure_of(model) == structure
    assert_same(model(x), expected)


def test_a_target_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        TARGETS["onnxruntime"].gate_bits = 4


def test_a_checkpoint_loads_into_a_model_of_its_target():
    model, x = aimed(Gated()), images()
    other = paddle_qat.quantize(Gated(), images(3, size=6), target="onnxruntime").eval()
    result = paddle_qat.load_state_dict(other, model.state_dict())
    assert result.ignored == result.missing == []
    assert_same(other(x), model(x))


@pytest.mark.parametrize("target", ["onnxruntime", "paddle", "openvino", "tensorrt"])
def test_a_stored_checkpoint_of_the_target_opens_whole(target):
    stored = json.loads(
        (Path(__file__).parents[1] / "checkpoints" / f"{target}_1.json").read_text()
    )
    x = paddle.to_tensor(stored["input"])
    model = paddle_qat.quantize(Gated(), x, target=target).eval()
    result = paddle_qat.load_state_dict(model, {k: np.array(v) for k, v in stored["state"].items()})
    assert result.ignored == result.missing == []
    # Paddle's grids have changed since, so it rounds otherwise.
    assert relative_error(model(x), stored["output"]) < (0.05 if target == "paddle" else 1e-5)


@pytest.mark.parametrize("targets", [("onnxruntime", None), (None, "onnxruntime")])
def test_a_checkpoint_of_another_target_is_refused(targets):
    saved, model = (paddle_qat.quantize(Gated(), images(), target=target) for target in targets)
    with pytest.raises(ValueError, match="target='onnxruntime'"):
        paddle_qat.load_state_dict(model, saved.state_dict())
