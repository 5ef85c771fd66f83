"""Models that hold every kind of object that quantizing adds, as a release pickles them.

    PYTHONPATH=RELEASE python tests/pickled_models.py tests/checkpoints/models_COMMIT.pickle.gz

A pickle knows each op by its place in the source, so no ``forward`` here may change.
"""

import gzip
import pickle
import sys
import tempfile
import warnings

import paddle
from paddle import nn
from paddle.nn import functional as F
from released_models import EveryPlacement

import paddle_qat
from paddle_qat import Rule, quantize, quantizers
from paddle_qat.preprocess import PACT
from paddle_qat.quantizers import IntGrid, MinMax, Quantizer


class Adapted(nn.Linear):
    def __init__(self, size):
        super().__init__(size, size)
        self.lora_A, self.lora_B = (self.create_parameter(x) for x in ([size, 1], [1, size]))

    def forward(self, x):
        return F.linear(x, self.weight, self.bias) + x @ self.lora_A @ self.lora_B


class Language(nn.Layer):
    def __init__(self):
        super().__init__()
        self.table, self.adapted = nn.Embedding(6, 8), Adapted(8)
        self.block = nn.TransformerEncoderLayer(8, 2, 4, 0.0)

    def forward(self, x):
        y = self.block(self.adapted(self.table((x.flatten(1)[:, :4] > 0).astype("int64"))))
        return paddle.matmul(y, self.table.weight, transpose_y=True)


class Recurrent(nn.Layer):
    def __init__(self):
        super().__init__()
        self.conv, self.add = nn.Conv1D(2, 2, 1), paddle_qat.wrappers.QuantizedAdd()
        self.lstm, self.gru = nn.RNN(nn.LSTMCell(16, 2)), nn.RNN(nn.GRUCell(2, 2))

    def forward(self, x):
        x = x.flatten(2)
        return self.gru(self.lstm(self.add(x, self.conv(x)))[0])[0]


class Branching(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body = cnn()

    def forward(self, x):
        y = self.body(x)
        if y.sum() > 0:
            y = y * 2
        return paddle.concat([y, y.astype("float64").astype("float32")], 1).reshape(
            [x.shape[0], -1]
        )


def cnn():
    layers = nn.Conv2D(2, 4, 3), nn.BatchNorm2D(4), nn.ReLU(), nn.Conv2DTranspose(4, 2, 1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 4), nn.LayerNorm(4), nn.Linear(4, 3))


def uneven(x):
    """``calibrate`` gives it gains."""
    model = nn.Sequential(nn.Conv2D(2, 4, 3), nn.ReLU(), nn.Conv2D(4, 4, 1))
    sizes = paddle.to_tensor([1.0, 1.0, 1.0, 300.0])
    model[0].weight.set_value(model[0].weight * sizes.reshape([4, 1, 1, 1]))
    model[2].weight.set_value(model[2].weight / sizes.reshape([1, 4, 1, 1]))
    return quantize(model, x)


def from_parts(x):
    grid = quantizers.AqtGrid(4, "symmetric")
    bounds = Quantizer(grid, quantizers.GetBounds())
    floats = Quantizer(quantizers.FloatGrid.e4m3(scaled=True), MinMax())
    rules = [
        Rule("0", weight_quantize_layer=quantizers.DoReFa, act_quantize_layer=quantizers.DSQ),
        Rule("3", weight_quantize_layer=quantizers.Binary, act_quantize_layer=bounds),
        Rule("5", weight_quantize_layer=Quantizer(IntGrid(4), MinMax(), group_size=4)),
        Rule("5", act_quantize_layer=floats, act_preprocess_layer=PACT),
        Rule("7", activation_bits=1, weight_preprocess_layer=nn.Tanh),
    ]
    return paddle_qat.reduce_precision(quantize(cnn(), rules=rules), quantizers.FloatGrid.e5m2())


def loaded(x):
    with tempfile.TemporaryDirectory() as folder:
        model = Branching()
        model.eval()
        paddle.jit.save(model, f"{folder}/m", [paddle.static.InputSpec([None, *x.shape[1:]])])
        return quantize(paddle_qat.load_inference_model(f"{folder}/m"), x, target="onnxruntime")


def paddle3(x):
    from paddle.quantization.observers import AbsmaxObserver
    from paddle_quanters import PerChannel

    config = paddle_qat.QuantConfig(AbsmaxObserver(), PerChannel())
    return paddle_qat.QAT(config).quantize(cnn())


def aimed(target, **options):
    return lambda x: quantize(EveryPlacement(), x, target=target, **options)


MODELS = {
    "delayed": lambda x: quantize(cnn(), x, quant_delay=1, freeze_bn_delay=9),
    "low bits": lambda x: quantize(cnn(), x, weight_bits=4, activation_bits=4),
    "frozen": lambda x: quantize(cnn(), x, recipe="tensorflow", weight_preprocess_layer=nn.Tanh),
    "uneven": uneven,
    "from parts": from_parts,
    "recurrent": lambda x: quantize(Recurrent(), x),
    "transformer": lambda x: quantize(
        Language(), recipe="transformer", rules=[Rule("block.self_attn.query", activation_bits=8)]
    ),
    "blocks": lambda x: quantize(
        Language(), x, recipe="transformer", target="onnxruntime", weight_bits=4
    ),
    "built-in": lambda x: paddle_qat.ImperativeQuantAware(
        weight_quantize_type="lsq_weight", fuse_conv_bn=True
    ).quantize(cnn()),
    "slim": lambda x: paddle_qat.slim.QAT(
        {"activation_preprocess_type": "PACT", "activation_quantize_type": "range_abs_max"}
    ).quantize(cnn()),
    "onnxruntime": aimed("onnxruntime"),
    "paddle": aimed("paddle"),
    "openvino": aimed("openvino", weight_bits=4),
    "loaded": loaded,
    "paddle3": paddle3,
}


def used(name):
    """The model after calibration and a training pass, with an input and its output."""
    paddle.seed(0)
    x = paddle.randn([16, 2, 4, 4])
    model = MODELS[name](x)
    paddle_qat.calibrate(model, [x, paddle.randn(x.shape)])
    model.train()
    model(x)
    if name == "frozen":
        paddle_qat.freeze(model)
    model.eval()
    with paddle.no_grad():
        return {"output": model(x).numpy(), "input": x.numpy(), "model": pickle.dumps(model)}


def main(path):
    warnings.simplefilter("ignore")
    stored = {}
    for name in MODELS:
        try:
            stored[name] = used(name)
        except Exception as error:  # An early release lacks the feature.
            print(f"Left out {name}: {error!r}")
    with gzip.GzipFile(path, "wb", mtime=0) as file:
        pickle.dump(stored, file, protocol=4)


if __name__ == "__main__":
    import pickled_models  # Or the pickles would name ``__main__``.

    pickled_models.main(sys.argv[1])
