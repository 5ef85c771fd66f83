"""Transformers on ONNX Runtime's kernel for blocks: tied heads, caches and adapters."""

import copy
from typing import ClassVar

import numpy as np
import onnx
import onnxruntime
import paddle
import pytest
from helpers import assert_close, no_warnings, relative_error, report
from paddle import nn
from paddle.nn import functional as F
from paddle.static import InputSpec
from runtimes import run_file

import paddle_qat
from paddle_qat.quantizers import IntGrid, MinMax, Quantizer

BLOCKS = {"target": "onnxruntime", "recipe": "transformer"}
IDS = InputSpec([None, None], "int64", "ids")
HEADS = {
    "flag": lambda h, table: paddle.matmul(h, table, transpose_y=True),
    "T": lambda h, table: h @ table.T,
    "t()": lambda h, table: h.matmul(table.t()),
    "linear": lambda h, table: F.linear(h, table.transpose([1, 0]), paddle.ones([200])),
}


class Decoder(nn.Layer):
    def __init__(self, width=128, head="flag"):
        super().__init__()
        self.head = head
        self.tokens = nn.Embedding(200, width, weight_attr=nn.initializer.Normal(0, 0.3))
        self.key, self.up = nn.Linear(width, width, bias_attr=False), nn.Linear(width, 96)
        self.down = nn.Linear(96, width)

    def forward(self, ids, cache=None):
        x = self.tokens(ids)
        keys = self.key(x) if cache is None else paddle.concat([cache, self.key(x)], 1)
        x = x + F.softmax(paddle.matmul(x, keys, transpose_y=True) * 0.1) @ keys
        logits = HEADS[self.head](x + self.down(F.gelu(self.up(x))), self.tokens.weight)
        return logits if cache is None else (logits, keys)


def tokens(batch=2, length=9):
    return paddle.randint(0, 200, [batch, length])


def run(path, **feeds):
    return onnxruntime.InferenceSession(path).run(
        None, {k: np.asarray(v) for k, v in feeds.items()}
    )


def op_types(path):
    return [node.op_type for node in onnx.load(path).graph.node]


@pytest.mark.parametrize(("bits", "width"), [(4, 128), (8, 128), (4, 100), (3, 24)])
def test_the_kernel_computes_what_was_trained(bits, width, tmp_path):
    model, ids = Decoder(width), tokens(3, 5)
    paddle_qat.quantize(model, tokens(), weight_bits=bits, **BLOCKS)
    model(ids).square().mean().backward()
    assert model.key.weight.grad.numpy().any()
    paddle_qat.calibrate(model.eval(), [tokens(8, 32) for _ in range(4)])
    result = paddle_qat.export(model, tmp_path / "m.onnx", [IDS])
    assert (result.integer_layers, result.float_sites) == (["key", "up", "down"], {})
    assert op_types(tmp_path / "m.onnx").count("MatMulNBits") == 4
    assert relative_error(run(tmp_path / "m.onnx", ids=ids)[0], model(ids)) < 2e-3


def test_activations_are_rounded_for_each_token_and_block():
    layer, x = nn.Linear(100, 8), paddle.randn([3, 100]) * paddle.arange(1, 101).astype("float32")
    paddle_qat.quantize(layer, x, **BLOCKS)
    blocks = np.split(x.numpy(), [64], axis=1)
    steps = [np.abs(block).max(axis=1, keepdims=True) / 127 for block in blocks]
    expected = np.hstack([np.rint(block / step) * step for block, step in zip(blocks, steps)])
    assert_close(layer.input_site(x), expected, atol=1e-4)


def test_float_activations_are_not_called_integer(tmp_path):
    model = paddle_qat.quantize(Decoder(), tokens(), activation_bits=None, **BLOCKS)
    result = paddle_qat.export(model, tmp_path / "m.onnx", [IDS])
    assert result.integer_layers == [] and result.relative_difference < 1e-4


@pytest.mark.parametrize("recipe", ["default", "transformer"])
@pytest.mark.parametrize("head", HEADS)
def test_a_tied_head_is_stored_once(head, recipe, tmp_path):
    model, ids = Decoder(head=head).eval(), tokens()
    expected = model(ids)
    with no_warnings():
        paddle_qat.quantize(model, ids, target="onnxruntime", recipe=recipe)
        paddle_qat.calibrate(model, [tokens(8, 32)])
        result = paddle_qat.export(model, tmp_path / "m.onnx", [IDS])
    assert result.size < 0.34 * result.float_size
    assert relative_error(run(tmp_path / "m.onnx", ids=ids)[0], expected) < 0.05


def test_a_tied_table_keeps_8_bits_unless_a_rule_says_otherwise():
    def bits(**options):
        model = paddle_qat.quantize(Decoder(), tokens(), weight_bits=4, **BLOCKS, **options)
        return [row["bits"] for row in report(model, "sites") if row["role"] == "weight"]

    assert bits() == [8, 4, 4, 4]
    assert bits(rules=[paddle_qat.Rule("tokens", weight_bits=4)]) == [4] * 4


def test_a_head_that_is_no_longer_tied_computes_as_written(monkeypatch):
    model, ids = paddle_qat.quantize(Decoder(head="T"), tokens(), **BLOCKS).eval(), tokens()
    model.tokens.weight.stop_gradient = True
    other = paddle.randn([200, 128])
    monkeypatch.setattr(type(other), "T", property(lambda _: other.t()))
    with paddle_qat.disabled(model):
        expected = model(ids)
    with pytest.warns(UserWarning, match="has other operands"):
        assert relative_error(model(ids), expected) < 0.05


def test_a_cache_may_start_empty(tmp_path):
    model, ids = paddle_qat.quantize(Decoder(), tokens(), weight_bits=4, **BLOCKS).eval(), tokens(1)
    spec = [IDS, InputSpec([None, None, 128], "float32", "cache")]
    paddle_qat.export(model, tmp_path / "m.onnx", spec, output_names=["logits", "keys"])
    assert [y.name for y in onnx.load(tmp_path / "m.onnx").graph.output] == ["logits", "keys"]
    _, keys = run(tmp_path / "m.onnx", ids=ids[:, :-1], cache=np.zeros((1, 0, 128), "float32"))
    last, _ = run(tmp_path / "m.onnx", ids=ids[:, -1:], cache=keys)
    assert relative_error(last, model(ids)[:, -1:]) < 2e-3


def test_what_has_no_such_kernel_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match="target='openvino' cannot run recipe='transformer'"):
        paddle_qat.quantize(Decoder(), tokens(), target="openvino", recipe="transformer")
    with pytest.raises(ValueError, match="activation_bits of 8 or None"):
        paddle_qat.quantize(Decoder(), tokens(), activation_bits=4, **BLOCKS)
    with pytest.raises(ValueError, match=r"opset=17.*MatMulNBits"):
        model = paddle_qat.quantize(Decoder(), tokens(), **BLOCKS)
        paddle_qat.export(model, tmp_path / "m.onnx", [IDS], opset=17)


def test_the_block_follows_a_users_groups(tmp_path):
    quantizer = Quantizer(IntGrid(4), MinMax(), group_size=32)
    model = paddle_qat.quantize(Decoder(), tokens(), weight_quantize_layer=quantizer, **BLOCKS)
    result = paddle_qat.export(model, tmp_path / "m.onnx", [IDS])
    assert result.error < 0.1 * result.quantization_error
    blocks = [
        a.i
        for n in onnx.load(result.files[0]).graph.node
        for a in n.attribute
        if a.name == "block_size"
    ]
    assert blocks == [32] * 4


def adapter_matrices(layer):
    layer.weight.stop_gradient = True
    layer.a = layer.create_parameter([64, 4])
    layer.b = layer.create_parameter([4, 48], default_initializer=nn.initializer.Constant(0))


class AddedProduct(nn.Linear):
    def __init__(self):
        super().__init__(64, 48)
        adapter_matrices(self)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x):
        return F.linear(x, self.weight, self.bias) + self.dropout(x) @ self.a @ self.b * 2


class AddedWeight(AddedProduct):
    def forward(self, x):
        return F.linear(x, self.weight + self.a @ self.b, self.bias)


class SideBranch(nn.Layer):
    def __init__(self, between=nn.Identity):
        super().__init__()
        self.base, self.a = nn.Linear(64, 48), nn.Linear(64, 4, bias_attr=False)
        self.between, self.b = between(), nn.Linear(4, 48, nn.initializer.Constant(0), False)
        self.base.weight.stop_gradient = True

    def forward(self, x):
        return self.base(x) + 0.5 * self.b(self.between(self.a(x)))


@pytest.mark.parametrize("options", [BLOCKS, {"target": "onnxruntime"}, {}], ids=str)
@pytest.mark.parametrize("kind", [AddedProduct, AddedWeight, SideBranch])
def test_adapters_train_and_ship_inside_one_integer_matrix(kind, options, tmp_path):
    model, x = nn.Sequential(kind(), nn.ReLU(), nn.Linear(48, 32)), paddle.randn([64, 64])
    wanted = copy.deepcopy(model).eval()(x + x[:, :1]).detach()
    with no_warnings():
        paddle_qat.calibrate(paddle_qat.quantize(model, x, weight_bits=4, **options), [x])
    frozen = [(p, p.numpy()) for p in model[0].parameters() if p.shape == [64, 48]]
    optimizer, losses = paddle.optimizer.Adam(2e-2, parameters=model[0].parameters()), []
    for _ in range(40):
        losses.append(F.mse_loss(model(x), wanted))
        losses[-1].backward()
        optimizer.step()
        optimizer.clear_grad()
    assert losses[-1] < 0.5 * losses[0] and all((p.numpy() == old).all() for p, old in frozen)
    result = paddle_qat.export(model, tmp_path / "m.onnx", [InputSpec([None, 64], name="x")])
    products = [op for op in op_types(tmp_path / "m.onnx") if op.startswith(("MatMul", "Gemm"))]
    assert len(products) == len(result.integer_layers) == 2
    assert relative_error(run(tmp_path / "m.onnx", x=x)[0], model.eval()(x)) < 0.01


def test_a_branch_with_an_activation_is_no_adapter():
    model = paddle_qat.quantize(SideBranch(nn.ReLU))
    assert {row["layer"] for row in report(model, "sites")} == {"base", "a", "b"}


class BaseConfig:
    """As PaddleFormers writes it."""

    aliases: ClassVar = {"gain": "scale"}

    def __getattribute__(self, key):
        if key != "aliases" and key in super().__getattribute__("aliases"):
            key = super().__getattribute__("aliases")[key]
        return super().__getattribute__(key)

    def get(self, key):
        return self.__getattribute__(key)


class Config(BaseConfig):
    scale = 3.0


class Configured(nn.Layer):
    config = Config()

    def forward(self, x):
        return x * self.config.get("gain")


def test_a_config_that_maps_its_attributes_is_traced(tmp_path):
    x = paddle.randn([2, 4])
    paddle_qat.export(Configured(), tmp_path / "m.onnx", [x])
    assert np.allclose(run_file("onnxruntime", tmp_path / "m.onnx", [x]), 3 * x.numpy())


def test_ranges_that_need_no_data_cost_one_pass():
    model, passes = Decoder(), []
    paddle_qat.quantize(model, tokens(), **BLOCKS)
    batches = [tokens(1, 8 + index) for index in range(200)]
    model.register_forward_pre_hook(lambda _, args: passes.append(args[0].shape))
    paddle_qat.calibrate(model, batches)
    assert len(passes) < len(batches) // 2
