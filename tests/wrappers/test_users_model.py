"""A quantized model is still the user's model."""

import copy

import numpy as np
import paddle
import pytest
from helpers import (
    Gain,
    Net,
    activation_sites,
    assert_close,
    assert_same,
    assert_state,
    batch_norm,
    conv,
    images,
    mlp,
    no_warnings,
    relative_error,
    skipped,
    state_of,
    structure_of,
    train,
)
from paddle import nn
from versions import PICKLED, after_paddle_3_0

import paddle_qat
from paddle_qat import Rule
from paddle_qat.preprocess import PACT
from paddle_qat.wrappers import QuantizedConv2D, QuantizedLinear


class Scaled(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self._factor, self.calls = 3, 0

    def forward(self, features, extra=0.0):
        self.calls += 1
        return super().forward(features) * self._factor + extra

    def describe(self):
        return f"times {self._factor}"

    def extra_repr(self):
        return self.describe()


def residual_model():
    block = paddle.vision.models.resnet.BasicBlock(4, 4)
    return nn.Sequential(conv(), batch_norm(), nn.ReLU(), block, nn.Flatten(), Scaled(256, 3))


def assert_quantized(y, float_y, bound=0.05):
    assert 1e-5 < relative_error(y.numpy(), float_y.numpy()) < bound


@pytest.mark.parametrize("bits", [8, 4])
def test_a_float_checkpoint_loads_before_or_after(bits):
    checkpoint, x = residual_model().state_dict(), images()
    before, after = residual_model(), residual_model()
    before.set_state_dict(checkpoint)
    for model in (before, after):
        paddle_qat.quantize(model, x, weight_bits=bits)
    with pytest.warns(UserWarning, match="_site"):
        missing, unexpected = after.set_state_dict(checkpoint)
    assert unexpected == []
    assert all("_site" in key for key in missing)
    assert_same(after(x).numpy(), before(x).numpy())


SETTINGS = [
    {},
    {"weight_bits": 3, "activation_bits": 3, "act_preprocess_layer": PACT(None)},
    {"recipe": "tensorflow", "quant_delay": 3, "freeze_bn_delay": 5},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=["default", "learned", "delays"])
def test_resume_is_exact(kernel, settings, tmp_path):
    x, labels = images(), paddle.randint(0, 3, [4])

    def start():
        with paddle.utils.unique_name.guard():
            model = paddle_qat.quantize(residual_model(), x, **settings)
            return model, paddle.optimizer.Adam(1e-3, parameters=model.parameters())

    model, optimizer = start()
    with paddle.utils.unique_name.guard():
        train(model, x, labels, 2, optimizer)
    paddle.save([model.state_dict(), optimizer.state_dict()], str(tmp_path / "run"))
    resumed, resumed_optimizer = start()
    states = paddle.load(str(tmp_path / "run"))
    assert resumed.set_state_dict(states[0]) == ([], [])
    resumed_optimizer.set_state_dict(states[1])
    with paddle.utils.unique_name.guard():
        losses = train(resumed, x, labels, 4, resumed_optimizer)
    assert losses == train(model, x, labels, 4, optimizer)
    assert_state(resumed, state_of(model))


@pytest.mark.parametrize("clone", [copy.deepcopy, PICKLED])
@pytest.mark.parametrize("settings", SETTINGS, ids=["default", "learned", "delays"])
def test_copies_are_exact_and_independent(clone, settings):
    x = images()
    model = paddle_qat.quantize(residual_model(), x, **settings)
    model(x)
    twin, before = clone(model), state_of(model)
    outputs = [twin(x * step).numpy() for step in range(2, 7)]
    assert_state(model, before)
    assert_same([model(x * step).numpy() for step in range(2, 7)], outputs)
    assert_same(twin.eval()(x).numpy(), model.eval()(x).numpy())
    assert isinstance(twin[5], Scaled) and isinstance(twin[5], QuantizedLinear)


def test_a_subclass_keeps_its_forward_and_methods():
    model, x = nn.Sequential(Scaled(6, 4)), paddle.randn([5, 6])
    expected = model(x)
    layer = paddle_qat.quantize(model)[0]
    assert_quantized(layer(x), expected)
    assert_same(layer(features=x, extra=1.0).numpy(), layer(x).numpy() + 1)
    layer._factor = 0
    assert not layer(x).numpy().any()
    assert (layer.calls, layer.describe()) == (5, "times 0")
    assert "times 0" in repr(model)
    assert all(isinstance(layer, cls) for cls in (Scaled, nn.Linear, QuantizedLinear))


def test_a_weight_that_is_a_property_is_quantized():
    class Masked(nn.Linear):
        def __init__(self):
            nn.Layer.__init__(self)
            self.raw, self.bias, self.name = self.create_parameter([6, 6]), None, None

        @property
        def weight(self):
            return paddle.triu(self.raw)

    layer = paddle_qat.quantize(Masked(), weight_bits=2, activation_bits=None)
    assert all(len(np.unique(column)) <= 3 for column in layer(paddle.eye(6)).numpy().T)


def test_hooks_run_once_and_can_be_removed():
    model, x, seen = mlp(), paddle.randn([2, 6]), []
    model[0].register_forward_pre_hook(lambda layer, args: seen.append(layer) or args[0] * 0)
    early = model[0].register_forward_post_hook(lambda layer, args, y: y + 1)
    paddle_qat.quantize(model)
    late = model[0].register_forward_post_hook(lambda layer, args, y: y + 2)
    assert_same(model[0](x).numpy(), np.full((2, 8), 3))
    early.remove(), late.remove()
    assert not model[0](x).numpy().any()
    assert seen == [model[0]] * 2


@pytest.mark.parametrize("reparametrize", [nn.utils.weight_norm, nn.utils.spectral_norm])
@pytest.mark.parametrize("comes_first", [True, False])
def test_reparametrized_weights(reparametrize, comes_first):
    model, x = nn.Sequential(conv()), images()
    if comes_first:
        reparametrize(model[0])
    paddle_qat.quantize(model, x)
    if not comes_first:
        reparametrize(model[0])
    model(x).square().sum().backward()
    assert all(p.grad.abs().sum() > 0 for p in model.parameters())
    with paddle_qat.disabled(model.eval()):
        expected = model(x)
    assert_quantized(model(x), expected)


def test_other_layers_are_left_alone():
    model = nn.Sequential(conv(), batch_norm(), nn.ReLU())
    weight, before = model[0].weight, structure_of(model)
    paddle_qat.quantize(model)
    assert [row for row in structure_of(model) if row[0] in ("1", "2")] == before[2:]
    assert (len(model), type(model[0]), model[0]._groups) == (3, QuantizedConv2D, 1)
    assert model[0].weight is weight


def test_shared_layers_tied_weights_and_containers():
    shared, tied = nn.Linear(4, 4), nn.Linear(4, 4)
    tied.weight = shared.weight
    model = Net(
        lambda m, x: m.plain[0](m.by_key["a"](m.listed[0](x))),
        listed=nn.LayerList([shared]),
        by_key=nn.LayerDict({"a": tied}),
        again=shared,
    )
    model.plain = [shared]
    with no_warnings():
        paddle_qat.quantize(model)
    assert model.again is model.listed[0] is model.plain[0]
    assert isinstance(model.again, QuantizedLinear)
    assert model.by_key["a"].weight is model.again.weight
    assert activation_sites(model) == ["by_key.a:input", "listed.0:input"]


@pytest.mark.parametrize(
    ("build", "call"),
    [
        (lambda: conv(8, 4, data_format="NHWC"), lambda m, x: m(x)),
        (lambda: conv(groups=4, bias_attr=False), lambda m, x: m(x=x)),
        pytest.param(
            lambda: conv(padding_mode="reflect"),
            lambda m, x: m(input=x),
            marks=after_paddle_3_0("has no such keyword"),
        ),
        (lambda: conv(padding_mode="circular"), lambda m, x: m(m(x) * 0 + x)),
        (lambda: nn.Conv2D(4, 4, 3, 2, "SAME", 1), lambda m, x: m.forward(x)),
        (lambda: nn.Conv2DTranspose(4, 6, 3, 2, groups=2), lambda m, x: m(x, output_size=[18, 18])),
        (lambda: nn.Conv2DTranspose(8, 2, 3, 2, 0, 1, data_format="NHWC"), lambda m, x: m(x)),
        (lambda: nn.Linear(8, 2), lambda m, x: m(input=x)),
    ],
)
def test_layer_options_and_keyword_calls(build, call):
    layer, x = build(), images()
    expected = call(layer, x)
    paddle_qat.quantize(layer, weight_bits=16)
    assert_quantized(call(layer, x), expected)
    assert relative_error(call(layer, x).numpy(), expected.numpy()) > 1e-3  # From the input.


def test_mode_carries_over():
    model = mlp()
    model[2].eval()
    paddle_qat.quantize(model, act_preprocess_layer=PACT)
    assert [{s.training for s in model[i].sublayers(True)} for i in (0, 2)] == [{True}, {False}]
    assert {layer.training for layer in model.train().sublayers()} == {True}


def test_dtype_carries_over():
    model, x = mlp().to(dtype="float64"), paddle.randn([4, 6], "float64")
    expected = model(x)
    paddle_qat.quantize(model, x, act_preprocess_layer=Gain)
    y = model(x)
    y.sum().backward()
    assert_quantized(y, expected)
    assert y.dtype == model[0].weight.grad.dtype == paddle.float64
    assert model[0].input_site.preprocess.gain.dtype == paddle.float64


def test_a_model_that_is_one_linear():
    layer = nn.Linear(6, 6)
    assert paddle_qat.quantize(layer, weight_bits=2, activation_bits=None) is layer
    assert all(len(np.unique(column)) <= 3 for column in layer(paddle.eye(6)).numpy().T)


def test_a_model_with_nothing_to_quantize_is_refused():
    with pytest.raises(ValueError, match=r"nothing to quantize.*Conv2D"):
        paddle_qat.quantize(nn.Sequential(nn.ReLU()))
    hidden = nn.Layer()
    hidden.stages = [nn.Linear(2, 2)]
    with pytest.raises(ValueError, match=r"'stages': it is a plain list; use nn.LayerList"):
        paddle_qat.quantize(hidden)
    with pytest.warns(UserWarning, match="Every layer .* stays float"):
        paddle_qat.quantize(mlp(), rules=[Rule("*", skip=True)])


def test_weights_left_float_are_reported():
    model = nn.Sequential(nn.Bilinear(2, 2, 2), nn.LayerNorm(2), nn.Linear(2, 2), nn.Linear(2, 2))
    model[3].forward = lambda x: x
    with pytest.warns(UserWarning, match="'0': there is no quantized Bilinear.*'3': its forward"):
        paddle_qat.quantize(model)
    assert list(skipped(model)) == ["0", "3"]


@pytest.mark.parametrize("with_examples", [False, True])
def test_a_second_quantize_never_wraps_twice(with_examples):
    x = images()
    model = paddle_qat.quantize(residual_model(), x if with_examples else None)
    before = structure_of(model)
    with pytest.warns(UserWarning, match="already quantized"):
        paddle_qat.quantize(model, x, weight_bits=2)
    assert structure_of(model) == before


def test_a_compiled_model_is_refused():
    model = paddle.jit.to_static(mlp(), full_graph=True)
    model(paddle.randn([2, 6]))
    with pytest.raises(ValueError, match="Quantize first"):
        paddle_qat.quantize(model)


@pytest.mark.parametrize("full_graph", [True, False])
@pytest.mark.parametrize("settings", [SETTINGS[0], SETTINGS[2]], ids=["default", "delays"])
def test_to_static_trains_as_eager_does(full_graph, settings):
    x, labels = images(), paddle.randint(0, 3, [4])
    eager = paddle_qat.quantize(residual_model(), x, weight_bits=16, activation_bits=16, **settings)
    static = paddle.jit.to_static(copy.deepcopy(eager), full_graph=full_graph)
    for model in (eager, static):
        train(model, x, labels, 6, paddle.optimizer.SGD(1e-3, parameters=model.parameters()))
    for key, value in state_of(eager).items():
        assert_close(static.state_dict()[key].numpy(), value, atol=2e-3, rtol=2e-3)
