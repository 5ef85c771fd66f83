"""What the folders of Paddle 1 and 2 hold beside their ops."""

import numpy as np
import paddle
import pytest
from helpers import assert_close
from old_programs import in_paddle_inference, tensor_bytes, write
from paddle import nn
from paddle.static import InputSpec

from paddle_qat import load_inference_model

RANDOM = np.random.default_rng(0)
X, BIAS = (RANDOM.normal(size=(3, 2, 4)).astype("float32") for _ in range(2))


def adding(folder, name="bias", **others):
    ops = [("elementwise_add", {"X": "x", "Y": name}, {"Out": "y"}, {})]
    return write(folder, ops, {"x": X}, {name: BIAS} | others, {"y": X})


def test_variables_that_no_op_reads(tmp_path):
    folder = adding(tmp_path, a_step=np.ones(1, "int64"), old_weight=X[0])
    assert_close(load_inference_model(folder)(X), X + BIAS)


@pytest.mark.parametrize(
    ("program", "parameters"), [("__model__", "__params__"), ("model", "params")]
)
def test_paddle_1_with_one_file_of_parameters(program, parameters, tmp_path):
    (adding(tmp_path) / "m.pdmodel").rename(tmp_path / program)
    (tmp_path / "m.pdiparams").rename(tmp_path / parameters)
    for path in (tmp_path, tmp_path / program):
        assert_close(load_inference_model(path)(X), X + BIAS)


def apart(folder, name):
    (adding(folder, name) / "m.pdmodel").rename(folder / "__model__")
    (folder / "m.pdiparams").unlink()
    return folder


def test_paddle_1_with_a_file_for_each_parameter(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"fc\.b_0 is missing"):
        load_inference_model(apart(tmp_path, "fc.b_0"))
    (tmp_path / "fc.b_0").write_bytes(tensor_bytes(BIAS))
    model = load_inference_model(tmp_path)
    assert_close(model(X), X + BIAS)
    assert str((tmp_path / "fc.b_0").resolve()) in model.interface.source_files


def test_a_parameter_lies_in_its_models_folder(tmp_path):
    (tmp_path / "bias").write_bytes(tensor_bytes(BIAS))
    with pytest.raises(ValueError, match="outside its folder"):
        load_inference_model(apart(tmp_path / "model", "../bias"))


@pytest.mark.parametrize(("mode", "gates", "states"), [("GRU", 3, 1), ("LSTM", 4, 2)])
def test_a_recurrent_layer_with_its_dropout_state(mode, gates, states, tmp_path):
    shapes = {"w0": (5 * gates, 4), "w1": (5 * gates, 5), "w2": 5 * gates, "w3": 5 * gates}
    saved = {name: RANDOM.normal(size=shape).astype("float32") for name, shape in shapes.items()}
    feeds = {"x": X} | {f"h{i}": np.zeros((1, 2, 5), "float32") for i in range(states)}
    inputs = {"Input": "x", "PreState": [*feeds][1:], "WeightList": [*saved]}
    last = [f"last{i}" for i in range(states)]
    outputs = {"Out": "y", "State": last, "Reserve": "r", "DropoutState": "state"}
    settings = {"mode": mode, "hidden_size": 5, "input_size": 4, "is_test": True}
    saved["state"] = np.zeros(0, "uint8")
    results = {"y": np.zeros((3, 2, 5), "float32")}
    write(tmp_path, [("rnn", inputs, outputs, settings)], feeds, saved, results)
    (expected,) = in_paddle_inference(tmp_path, feeds, False)
    assert_close(load_inference_model(tmp_path)(feeds), expected, atol=1e-5)


def test_what_cannot_be_loaded_is_not_called_truncated(tmp_path):
    (adding(tmp_path) / "m.pdiparams").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="git lfs pull"):
        load_inference_model(tmp_path)
    write(tmp_path, [("no_such_op", {"X": "x"}, {"Out": "y"}, {})], {"x": X}, {}, {"y": X})
    with pytest.raises(ValueError, match=r"lacks: no_such_op\. Save"):
        load_inference_model(tmp_path)
    model = nn.Linear(4, 4)
    model.to(dtype="bfloat16")
    paddle.jit.save(model, str(tmp_path / "half" / "m"), [InputSpec([None, 4], "bfloat16")])
    with pytest.raises(ValueError, match=r"BF16.*float32"):
        load_inference_model(tmp_path / "half")
