"""Run by test_device.py, where the default device is one whose memory the host cannot read."""

import copy
import os
import pickle

import numpy as np
import paddle
import pytest
from helpers import assert_close, batch_norm, conv, relative_error, report, state_of, train
from paddle import nn

import paddle_qat
from paddle_qat.preprocess import PACT

OPTIONS = {
    "default": {},
    "pact": {"act_preprocess_layer": PACT},
    "4 bits": {"weight_bits": 4, "activation_bits": 4},
    "target": {"target": "onnxruntime"},
    "paddle": {"recipe": "paddle"},
    "tensorflow": {"recipe": "tensorflow"},
    "transformer": {"recipe": "transformer"},
}


def network():
    """With enough sites for their ranges to be batched."""
    blocks = (layer for _ in range(7) for layer in (conv(), batch_norm(), nn.ReLU()))
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(64, 3))


def batches(count=3):
    return [np.random.randn(8, 4, 4, 4).astype("float32") for _ in range(count)]


def test_the_host_cannot_read_the_device():
    x = paddle.ones([4])
    assert x.place.is_custom_place()
    with pytest.raises(OSError, match="Bad address"):
        os.write(os.pipe()[1], (np.ctypeslib.ctypes.c_char * 16).from_address(x.data_ptr()))


@pytest.mark.parametrize("batch_place", ["cpu", None])
@pytest.mark.parametrize("name", OPTIONS)
def test_training_gives_what_it_gives_on_the_cpu(name, batch_place):
    x, labels, device = batches(1)[0], np.arange(8) % 3, paddle.get_device()
    state, results = state_of(network()), []
    for where in ("cpu", device):
        paddle.set_device(where)
        model = network()
        model.set_state_dict(state)
        paddle_qat.quantize(model, paddle.to_tensor(x), **OPTIONS[name])
        optimizer = paddle.optimizer.SGD(1e-3, parameters=model.parameters())
        batch = paddle.to_tensor(x, place=batch_place)
        results.append(train(model, batch, paddle.to_tensor(labels), 3, optimizer))
    assert_close(*results, rtol=0.1 if name == "4 bits" else 0.02)


@pytest.mark.parametrize("target", [None, "onnxruntime", "openvino", "tensorrt", "paddle"])
def test_calibrate_and_export(target, tmp_path):
    model, data = network().eval(), batches()
    x = paddle.to_tensor(data[0])
    expected = model(x).numpy()
    paddle_qat.calibrate(paddle_qat.quantize(model, x, target=target), data, adapt_weights=True)
    assert relative_error(model(x), expected) < 0.1
    result = paddle_qat.export(model, tmp_path / ("m" if target == "paddle" else "m.onnx"), [x])
    # Without VNNI, Paddle moves a few weights, after which the two round independently.
    assert result.error < 2 * result.quantization_error < 0.2
    assert all(each.place.is_custom_place() for each in model.state_dict().values())


def test_the_other_entry_points(tmp_path):
    model, data = network().eval(), batches()
    x, fresh = paddle.to_tensor(data[0]), copy.deepcopy(model)
    for each in (model, fresh):
        paddle_qat.quantize(each, x, target="onnxruntime", weight_bits=4)
    # Alike channels, so that rounding errors can cancel.
    result = paddle_qat.finetune(
        model, [x + x.mean(1, keepdims=True) * 9 for x in data * 2], steps=4
    )
    assert result.error < 1
    assert paddle_qat.summary(model, [x]).to_dict()["sites"] and report(model, "sites")
    paddle.save(model.state_dict(), str(tmp_path / "state"))
    paddle_qat.load_state_dict(fresh, tmp_path / "state")
    for other in (fresh, pickle.loads(pickle.dumps(model))):
        assert_close(other(x), model(x).numpy())
    paddle_qat.reestimate_batch_norm(model, data)
    paddle_qat.freeze(model.train())
    before = state_of(model)
    model(x * 3).sum().backward()
    assert all(np.array_equal(before[key], value) for key, value in state_of(model).items())


def test_blocks_of_a_transformer(tmp_path):
    model = nn.Sequential(nn.Embedding(50, 64), nn.TransformerEncoderLayer(64, 2, 64, 0.0)).eval()
    ids = paddle.randint(0, 50, [4, 12])
    paddle_qat.quantize(model, ids, target="onnxruntime", recipe="transformer", weight_bits=4)
    paddle_qat.calibrate(model, [ids])
    assert len(paddle_qat.export(model, tmp_path / "m.onnx", [ids]).integer_layers) == 6
