"""Our QAT, PTQ and QuantConfig beside Paddle's."""

import copy
import inspect
import pickle

import numpy as np
import onnxruntime
import paddle
import paddle_quanters as own
import pytest
from helpers import (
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
    report,
    state_of,
    structure_of,
)
from paddle import nn, quantization
from paddle.nn.quant import Stub
from paddle.nn.quant.qat import QuantedLinear
from paddle.quantization.observers import AbsmaxObserver, GroupWiseWeightObserver
from paddle.quantization.quanters import FakeQuanterWithAbsMaxObserver as Average
from paddle.static import InputSpec

import paddle_qat
from paddle_qat import PTQ, QAT, QuantConfig

SPEC = [InputSpec([None, 4, 8, 8])]


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.relu = conv(), batch_norm(), nn.ReLU()
        self.shortcut, self.stub = nn.Sequential(), Stub(Average(bit_length=6))
        self.unused = nn.Dropout()

    def forward(self, x):
        return self.relu(self.stub(self.relu(self.norm(self.conv(x)))) + self.shortcut(x))


def model_of_all_kinds():
    head = nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.LayerNorm(8), nn.Linear(8, 3))
    return nn.Sequential(conv(), Block(), nn.AvgPool2D(2), head)


def cnn():
    layers = conv(4, 16), batch_norm(16), nn.ReLU(), conv(16, 16), nn.ReLU(), nn.AvgPool2D(4)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 3))


def both(kind, config, model):
    """Paddle's tool and its model, and then ours."""
    model.eval() if kind == "PTQ" else model.train()
    tools = getattr(quantization, kind)(config), getattr(paddle_qat, kind)(config)
    return [x for tool in tools for x in (tool, tool.quantize(model))]


def assert_alike(ours, theirs):
    """A value within an ulp of a tie may land on either level, so a few examples may differ."""
    gaps = np.abs(np.asarray(ours) - np.asarray(theirs)).reshape(len(ours), -1).max(1)
    assert np.mean(gaps < 1e-4) >= 0.75, gaps


def everywhere(model):
    return quantization.QuantConfig(Average(), Average())


def by_precedence(model):
    config = QuantConfig(Average(0.5), Average(bit_length=7))
    config.add_layer_config([model[3][1]], None, Average(bit_length=3))
    config.add_type_config([nn.Linear, nn.ReLU], Average(bit_length=5), None)
    config.add_name_config(model[1].full_name(), Average(bit_length=4), Average(bit_length=4))
    config.add_type_config(nn.LayerNorm, None, None)
    return config


def only_a_part(model):
    config = quantization.QuantConfig(None, None)
    config.add_layer_config(model[1], None, Average())
    return config


def with_a_leaf(model):
    config = QuantConfig(Average(bit_length=5), Average())
    config.add_customized_leaf(Block)
    return config


def with_own_quanters(model):
    return QuantConfig(own.Clipped(inner=Average(), alpha=2.0), own.PerChannel(bits=4))


CONFIGS = [everywhere, by_precedence, only_a_part, with_a_leaf, with_own_quanters]


def test_the_signatures_are_paddles():
    for name in ("QAT", "PTQ"):
        for method in ("__init__", "quantize", "convert"):
            ours, theirs = (
                inspect.signature(getattr(getattr(x, name), method)).parameters.values()
                for x in (paddle_qat, quantization)
            )
            assert [(p.name, p.default) for p in ours if p.kind is not p.KEYWORD_ONLY] == [
                (p.name, p.default) for p in theirs
            ]


@pytest.mark.parametrize("make_config", CONFIGS)
def test_training_and_evaluation_are_paddles(kernel, make_config):
    model = model_of_all_kinds()
    before = structure_of(model)
    with no_warnings():
        _, theirs, qat, ours = both("QAT", make_config(model), model)
    assert structure_of(model) == before
    pairs = [(ours[0].weight, theirs[0].weight), (ours[3][1].weight, theirs[3][1].weight)]
    for _ in range(3):
        x, direction = images(8), paddle.randn([8, 3])
        outputs = ours(x), theirs(x)
        assert_alike(*outputs)
        for y in outputs:
            (y * direction).sum().backward()
        for mine, paddles in pairs:
            assert relative_error(mine.grad, paddles.grad) < 0.02
            paddles.set_value(paddles - 0.01 * paddles.grad.sign())
            mine.set_value(paddles)
    ours.eval(), theirs.eval()
    x = images(16) * 2
    assert_alike(ours(x), theirs(x))
    assert_alike(qat.convert(ours)(x), theirs(x))


@pytest.mark.parametrize(
    "activation, weight",
    [
        (AbsmaxObserver(), AbsmaxObserver()),
        (AbsmaxObserver(4), AbsmaxObserver(3)),
        (AbsmaxObserver((4, 3)), AbsmaxObserver((5, 2))),
        (own.Largest(share=0.6), own.Largest(share=0.8)),
    ],
    ids=["8 bits", "few bits", "fp8", "own"],
)
@pytest.mark.parametrize("remain_weight", [False, True])
def test_ptq_is_float_until_convert_and_then_paddles(kernel, activation, weight, remain_weight):
    model = cnn()
    paddles, theirs, ptq, ours = both("PTQ", QuantConfig(activation, weight), model)
    for x in (images(), images() * 2, images()):
        assert_close(ours(x), theirs(x))
        assert_close(ours(x), model(x))
    converted, x = ptq.convert(ours, remain_weight=remain_weight), images(16) * 3
    expected = paddles.convert(theirs, remain_weight=remain_weight)(x)
    assert_alike(converted(x), expected)
    assert relative_error(expected, model(x)) > 1e-3
    assert_close(ours(x), model(x))
    assert np.array_equal(converted[3].weight, model[3].weight) == remain_weight
    assert remain_weight or len(np.unique(converted[3].weight)) <= 256


def test_ptq_with_a_quanter_takes_in_data_as_paddles_does():
    _, theirs, _, ours = both("PTQ", QuantConfig(Average(), Average()), cnn())
    for x in (images(8), images(8) * 2):
        assert_alike(ours(x), theirs(x))


@pytest.mark.parametrize("weight", [GroupWiseWeightObserver(4), own.Largest(group_size=128)])
def test_groups_are_paddles_and_ship_as_integers(weight, tmp_path):
    model, x = nn.Sequential(nn.Linear(256, 6)), paddle.randn([8, 256])
    paddles, theirs, ptq, ours = both("PTQ", QuantConfig(None, weight), model)
    ours(x), theirs(x)
    theirs = paddles.convert(theirs)
    assert_close(ptq.convert(ours)(x), theirs(x), atol=1e-5)
    assert not paddle_qat.export(ours, tmp_path / "m.onnx", [x]).float_sites
    loaded = ptq.quantize(nn.Sequential(nn.Linear(256, 6)))
    paddle_qat.load_state_dict(loaded, theirs.state_dict())
    assert_close(loaded(x), theirs(x), atol=1e-5)


def test_stock_quanters_are_ours_and_go_where_paddles_do():
    model = QAT(QuantConfig(Average(), Average())).quantize(paddle.vision.models.LeNet())
    sites = report(model, "sites")
    assert len(sites) == 14  # Five weights, their inputs, and those of four other leaves.
    assert {site["quantizer"] for site in sites} == {"symmetric, per tensor, MovingAverage"}


def test_the_config_is_read_when_the_tool_is_made_and_inplace_is_in_place():
    model, config = mlp(), QuantConfig(Average(), Average())
    qat = QAT(config)
    config.add_type_config(nn.ReLU, None, None)
    assert qat.quantize(model, inplace=True) is model
    assert activation_sites(model) == ["0:input", "1:input", "2:input"]
    model(paddle.randn([4, 6]))
    assert qat.convert(model, inplace=True) is model
    state = state_of(model)
    model(paddle.randn([4, 6]) * 5)
    assert_state(model, state)
    assert "Global config" in str(qat) and "Global config" in config.details()


def test_attention_gets_paddles_sites_only():
    layer = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, dropout=0))
    config = QuantConfig(Average(), Average())
    config.add_type_config(nn.Dropout, None, None)
    _, theirs, _, ours = both("QAT", config, layer)
    x = paddle.randn([8, 3, 8])
    assert_alike(ours(x), theirs(x))


class MyLinear(nn.Linear):
    pass


def test_other_layers_keep_float_weights_as_in_paddle_until_they_are_mapped():
    model, config = nn.Sequential(nn.Conv1D(2, 2, 1), MyLinear(6, 3)), everywhere(None)
    with pytest.warns(UserWarning, match=r"'0' \(Conv1D\), '1' \(MyLinear\) stay float"):
        _, theirs, _, ours = both("QAT", config, model)
    x = paddle.randn([8, 2, 6])
    assert_alike(ours(x), theirs(x))
    config.add_qat_layer_mapping(MyLinear, QuantedLinear)
    config.add_qat_layer_mapping(nn.Conv1D, paddle_qat.wrappers.QuantizedConv1D)
    with no_warnings():
        ours = QAT(config).quantize(model)
    assert sum(site["role"] == "weight" for site in report(ours, "sites")) == 2


def test_what_cannot_be_honoured_is_named():
    model, config = mlp(), QuantConfig(Average(), Average())
    before = structure_of(model)
    config.add_qat_layer_mapping(nn.Linear, MyLinear)
    with pytest.raises(ValueError, match=r"add_qat_layer_mapping\(Linear, MyLinear\).* '0'"):
        QAT(config).quantize(model, inplace=True)
    assert structure_of(model) == before
    config = QuantConfig(None, None)
    config.add_name_config("2", Average(), Average())
    config.add_type_config(nn.Conv2D, Average(), Average())
    with pytest.warns(UserWarning) as caught:
        QAT(config).quantize(Block())
    assert [str(each.message)[:21] for each in caught] == [
        "The config for '2' ha",
        "'stub' got no quanter",
    ]
    assert {each.filename for each in caught} == {__file__}
    with pytest.warns(UserWarning, match="Give the config a weight quanter"):
        QAT(QuantConfig(Average(), None)).quantize(cnn(), example_inputs=images(), target="paddle")
    with pytest.raises(TypeError, match=r"paddle_qat\.slim\.QAT"):
        QAT({"weight_bits": 4})
    with pytest.raises(TypeError, match="Layer class"):
        config.add_type_config("Linear")
    with pytest.raises(TypeError, match="full_name"):
        config.add_name_config(model)
    with pytest.raises(TypeError, match=r"StepLayer\.bit_length"):
        QAT(QuantConfig(own.Step(bits=(4, 3)), None)).quantize(model)


@pytest.mark.parametrize("observer", [AbsmaxObserver(), own.Largest()])
def test_a_model_without_data_is_converted_with_a_warning_and_not_exported(observer, tmp_path):
    ptq = PTQ(QuantConfig(observer, observer))
    model = ptq.quantize(mlp())
    with pytest.warns(UserWarning, match="no range for the input of '0'"):
        ptq.convert(model)
    with pytest.raises(ValueError, match="no range yet for the input of '0'"):
        paddle_qat.export(model, tmp_path / "m.onnx", [paddle.randn([2, 6])])


KINDS = {
    "stock quanters": (QAT, Average(), Average()),
    "stock observers": (PTQ, AbsmaxObserver(), AbsmaxObserver()),
    "own quanters": (QAT, own.Step(), own.PerChannel()),
    "own observers": (PTQ, own.Asymmetric(), own.Largest()),
}


def ready(kind, **options):
    cls, *quanters = KINDS[kind]
    tool = cls(QuantConfig(*quanters))
    model = tool.quantize(cnn(), **options)
    for _ in range(3):
        model(images(16))
    model.eval()
    return tool, model


@pytest.mark.filterwarnings("ignore:convert found no range")
@pytest.mark.parametrize("kind", KINDS)
def test_a_converted_model_saves_with_open_sizes_and_loads_again(kind, tmp_path):
    tool, model = ready(kind)
    converted, x = tool.convert(model), images(12)
    again = tool.convert(tool.quantize(cnn()))
    again.set_state_dict(converted.state_dict())
    again.eval()
    paddle.jit.save(again, str(tmp_path / "m"), SPEC)
    assert_alike(paddle.jit.load(str(tmp_path / "m"))(x), converted(x))
    assert_same(pickle.loads(pickle.dumps(converted))(x), converted(x))


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_from_before_convert_has_the_ranges(kind):
    (tool, model), x = ready(kind), images(8)
    again = tool.quantize(cnn())
    with no_warnings():
        paddle_qat.load_state_dict(again, model.state_dict())
    again.eval()
    assert_alike(tool.convert(again)(x), tool.convert(model)(x))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("converts", [False, True])
def test_export_summary_and_calibrate_take_it(kind, converts, tmp_path):
    (tool, model), x = ready(kind), images(16)
    expected = tool.convert(model)(x)
    model = tool.convert(model) if converts else model
    before = copy.deepcopy(model)(x)
    result = paddle_qat.export(model, tmp_path / "m.onnx", SPEC, inputs=[x])
    assert not result.float_sites
    session = onnxruntime.InferenceSession(str(tmp_path / "m.onnx"))
    shipped = session.run(None, {session.get_inputs()[0].name: x.numpy()})[0]
    assert relative_error(shipped, expected) < 0.02
    assert paddle_qat.summary(model, [x]).to_dict()["output_error"] > 1e-4
    assert_same(model(x), before)
    paddle_qat.calibrate(model, [x * 8, images(16) * 8])
    with paddle_qat.disabled(model):
        exact = model(x * 8)
    assert relative_error(model(x * 8), exact) > 1e-4
    if kind != "own quanters":  # Those learn by their gradients.
        assert relative_error(model(x * 8), exact) < 0.1


@pytest.mark.parametrize("kind", KINDS)
def test_a_target_gives_integer_kernels(kind, tmp_path):
    tool, model = ready(kind, example_inputs=images(), target="onnxruntime")
    assert len(report(model, "folds")) == 1
    x = images(16)
    converted = tool.convert(model)
    result = paddle_qat.export(converted, tmp_path / "m.onnx", SPEC, inputs=[x])
    assert result.integer_layers == ["0", "3", "7"]
    assert result.quantization_error < 0.2


def test_with_a_target_observers_are_float_until_convert_and_configs_hold():
    model, x = cnn(), images(16)
    model.eval()
    config = QuantConfig(None, None)
    config.add_type_config(nn.Conv2D, AbsmaxObserver(), AbsmaxObserver(4))
    config.add_type_config(nn.BatchNorm2D, None, None)
    ours = PTQ(config).quantize(model, example_inputs=x, target="onnxruntime")
    assert relative_error(ours(x), model(x)) < 1e-3
    assert len(report(ours, "folds")) == 1
    weights = {s["layer"]: s["bits"] for s in report(ours, "sites") if s["role"] == "weight"}
    assert weights == {"0": 4, "3": 4}
    assert 0.01 < relative_error(PTQ(config).convert(ours)(x), model(x)) < 0.3


@pytest.mark.parametrize("kind", ["stock observers", "own observers"])
def test_finetune_ends_the_observation(kind):
    model, x = ready(kind)[1], images(16)
    exact = model(x)
    paddle_qat.finetune(model, [x, images(16)], steps=1)
    assert 1e-4 < relative_error(model(x), exact) < 0.1


def test_convert_changes_no_result_of_a_model_with_gains_or_compensation():
    model, x = mlp(), paddle.randn([64, 6]) * paddle.to_tensor([1.0, 1, 1, 1, 1, 200])
    paddle_qat.calibrate(paddle_qat.quantize(model, x, weight_bits=4), [x]).eval()
    assert_close(PTQ(QuantConfig(None, None)).convert(model)(x), model(x))


def test_a_tied_weight_is_not_rounded_in_place():
    model = Net(lambda self, x: self.b(self.a(x)), a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    model.b.weight = model.a.weight
    config = QuantConfig(None, None)
    config.add_layer_config(model.a, None, AbsmaxObserver(2))
    assert_same(PTQ(config).convert(PTQ(config).quantize(model)).b.weight, model.b.weight)


@pytest.mark.parametrize("make_config", CONFIGS)
def test_a_checkpoint_of_paddles_qat_loads_whole(make_config, tmp_path):
    model = model_of_all_kinds()
    _, theirs, _, ours = both("QAT", make_config(model), model)
    for parameter in theirs.parameters():
        if not parameter.stop_gradient:
            parameter.set_value(parameter * 1.1)
    for _ in range(3):
        theirs(images(8) * 2)
    paddle.save(theirs.state_dict(), str(tmp_path / "m.pdparams"))
    with no_warnings():
        result = paddle_qat.load_state_dict(ours, tmp_path / "m.pdparams")
    assert result.ignored == result.missing == []
    for mode in ("eval", "train"):
        getattr(ours, mode)(), getattr(theirs, mode)()
        x = images(8)
        assert_alike(ours(x), theirs(x))


@pytest.mark.parametrize("observer", [AbsmaxObserver(6), own.Largest(share=0.7)])
@pytest.mark.parametrize("remain_weight", [False, True])
def test_a_checkpoint_of_paddles_ptq_loads_whole(observer, remain_weight):
    paddles, theirs, ptq, _ = both("PTQ", QuantConfig(observer, observer), cnn())
    theirs(images(8))
    ours, x = ptq.quantize(cnn()), images(16)
    with pytest.warns(UserWarning, match="Not in the checkpoint: .*input_site"):
        paddle_qat.load_state_dict(ours, theirs.state_dict())  # Paddle's observers save nothing.
    assert_close(ours(x), theirs(x))
    theirs, ours = paddles.convert(theirs, remain_weight=remain_weight), ptq.quantize(cnn())
    with no_warnings():
        result = paddle_qat.load_state_dict(ours, theirs.state_dict())
    assert result.ignored == result.missing == []
    assert_alike(ours(x), theirs(x))


def test_paddles_checkpoint_in_a_float_model_or_one_with_other_bits():
    model = cnn()
    paddles, theirs, _, _ = both("PTQ", QuantConfig(AbsmaxObserver(), AbsmaxObserver()), model)
    theirs(x := images(8))
    state, plain = paddles.convert(theirs).state_dict(), cnn()
    with pytest.warns(UserWarning, match="Ignored"):
        assert not paddle_qat.load_state_dict(plain, state).missing
    plain.eval()
    assert relative_error(plain(x), model(x)) < 0.05
    other = PTQ(QuantConfig(AbsmaxObserver(), AbsmaxObserver(4))).quantize(cnn())
    with pytest.raises(ValueError, match="levels of up to 127, not 7"):
        paddle_qat.load_state_dict(other, state)
