"""The exact sites for each pattern of dataflow."""

import copy
import random

import numpy as np
import paddle
import pytest
from helpers import (
    Net,
    Spy,
    activation_sites,
    assert_close,
    assert_same,
    assert_state,
    batch_norm,
    calibrate_plainly,
    conv,
    images,
    no_warnings,
    relative_error,
    report,
    skipped,
    state_of,
    structure_of,
    tensor,
)
from paddle import nn
from paddle.nn import functional
from vision_families import FAMILIES

import paddle_qat
from paddle_qat import Rule
from paddle_qat.preprocess import PACT
from paddle_qat.wrappers import QuantizedAdd, QuantizedConcat, QuantizedMatmul, QuantizedMultiply

LAYERS = {
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "swish": nn.Hardswish,
    "gate": nn.Sigmoid,
    "bn": batch_norm,
    "maxpool": lambda: nn.MaxPool2D(2),
    "avgpool": lambda: nn.AdaptiveAvgPool2D(1),
    "drop": nn.Dropout,
    "norm": lambda: nn.GroupNorm(2, 4),
    "depthwise": lambda: conv(groups=4),
    "wide": lambda: conv(8),
    "fc": lambda: nn.Linear(8, 8),
    "fc2": lambda: nn.Linear(8, 8),
    "add": QuantizedAdd,
    "mul": QuantizedMultiply,
    "cat": lambda: QuantizedConcat(1),
    "mm": QuantizedMatmul,
    "paddle_add": nn.quant.add,
    "paddle_cat": nn.quant.concat,
    "block": lambda: build(lambda m, x: x + m.relu(m.a(x))),
    **dict.fromkeys(["a", "b", "c", "head"], conv),
}


def build(function):
    """A model with the layers that ``function`` names."""
    names = [name for name in function.__code__.co_names if name in LAYERS]
    return Net(function, **{name: LAYERS[name]() for name in names})


def overlapping(m, x):
    first = m.a(x)
    second = m.relu(m.b(first) + first)
    return m.head(m.relu6(m.c(second) + second + first))


def excite(m, x):
    y = m.relu(m.a(x))
    return m.head(y * m.gate(m.b(m.avgpool(y))))


def siblings(m, x):
    y = functional.relu(m.a(x))
    return paddle.concat([m.b(y), m.c(y)], 1)


def two_outputs(m, x):
    y = m.relu(m.a(x))
    return {"features": y, "scores": [m.head(y)]}


PATTERNS = {
    "activation": (lambda m, x: m.head(m.relu(m.a(x))), "a:input relu:output"),
    "folded": (lambda m, x: m.head(m.relu6(m.bn(m.a(x)))), "a:input relu6:output"),
    "no activation": (lambda m, x: m.head(m.bn(m.a(x))), "a:input bn:output"),
    "functional activation": (lambda m, x: m.head(functional.relu(m.a(x))), "a:input head:input"),
    "activation that no kernel fuses": (
        lambda m, x: m.head(m.swish(m.a(x))),
        "a:input a:output swish:output",
    ),
    "linears around a float op": (lambda m, x: m.fc2(m.gate(m.fc(x))), "fc:input gate:output"),
    "lone activation": (lambda m, x: m.head(m.relu(m.norm(x))), "head:input"),
    "bypass": (lambda m, x: m.head(m.relu(m.a(x) + x)), ":input a:output relu:output"),
    "bypass without activation": (lambda m, x: m.head(m.a(x) + x), ":input a:output head:input"),
    "add after activation": (
        lambda m, x: m.head(m.block(m.a(x))),
        "a:input a:output block.relu:output block:output",
    ),
    "operand through a block's input": (
        lambda m, x: m.head(m.block(functional.relu(m.a(x)))),
        "a:input block:input block.relu:output block:output",
    ),
    "overlapping bypasses": (
        overlapping,
        "a:input a:output b:output relu:output c:output relu6:output",
    ),
    "separable": (lambda m, x: m.head(m.depthwise(x)), "depthwise:input depthwise:output"),
    "concat": (
        lambda m, x: m.wide(paddle.concat([m.a(x), m.relu(m.b(x))], 1)),
        ":input a:output relu:output wide:input",
    ),
    "squeeze and excite": (
        excite,
        "a:input relu:output avgpool:output b:output gate:output head:input",
    ),
    "max-pooling keeps the grid": (
        lambda m, x: m.head(m.drop(m.maxpool(m.relu(m.a(x))))),
        "a:input relu:output",
    ),
    "functional max-pooling too": (
        lambda m, x: m.head(functional.max_pool2d(m.relu(m.a(x)), 2)),
        "a:input relu:output",
    ),
    "average pooling does not": (
        lambda m, x: m.head(functional.avg_pool2d(m.relu(m.a(x)), 2)),
        "a:input relu:output head:input",
    ),
    "pooling before the activation": (
        lambda m, x: m.head(m.relu(m.maxpool(m.a(x)))),
        "a:input relu:output",
    ),
    "siblings share a site": (siblings, "a:input b:input"),
    "called twice": (
        lambda m, x: m.head(m.relu(m.a(m.relu(m.a(x))))),
        "a:input relu:output relu:output#1",
    ),
    "outputs stay float": (two_outputs, "a:input head:input"),
    "a masked sum stays float": (
        lambda m, x: m.fc2(functional.softmax(m.fc(x) + (x - 1e9))),
        "fc:input fc2:input",
    ),
    "QuantizedAdd": (
        lambda m, x: m.head(m.add(m.a(x), paddle.sin(x))),
        "a:input a:output add:input add:output",
    ),
    "QuantizedMultiply": (
        lambda m, x: m.head(m.mul(y=paddle.sin(x), x=m.a(x))),
        "a:input a:output mul:input mul:output",
    ),
    "QuantizedConcat": (
        lambda m, x: m.wide(m.cat([paddle.sin(x), m.a(x)])),
        "a:input a:output cat:input cat:output",
    ),
    "QuantizedMatmul": (
        lambda m, x: m.mm(m.fc(x), paddle.sin(x), transpose_y=True),
        "fc:input fc:output mm:input",
    ),
    "Paddle's functional layers": (
        lambda m, x: m.wide(m.paddle_cat([m.paddle_add(m.a(x), paddle.sin(x)), x.cos()], 1)),
        "a:input a:output paddle_add:input paddle_add:output paddle_cat:input paddle_cat:output",
    ),
}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_sites(pattern):
    function, expected = PATTERNS[pattern]
    model, x = build(function), images()
    spied = paddle_qat.quantize(copy.deepcopy(model), x, act_quantize_layer=Spy)
    assert activation_sites(spied) == sorted(expected.split())
    with no_warnings():
        spied(x)
    spies = [layer for layer in spied.sublayers() if isinstance(layer, Spy)]
    assert [len(spy.seen) for spy in spies] == [1] * len(expected.split())
    assert len({spy.seen[0].tobytes() for spy in spies}) == len(spies), "quantized twice"

    # Each convolution and Linear really gets its input on a grid.
    paddle_qat.quantize(model, x, activation_bits=3)
    calibrate_plainly(model, [x])
    levels = []
    for layer in model.sublayers():
        if isinstance(layer, (nn.Conv2D, nn.Linear)):
            compute = layer._compute
            vars(layer)["_compute"] = lambda args, kwargs, compute=compute: (
                levels.append(len(np.unique(args[0].numpy()))) or compute(args, kwargs)
            )
    model.eval()(x)
    assert levels and max(levels) <= 8


def test_the_tensorflow_recipe_quantizes_the_output():
    model = build(lambda m, x: m.relu6(m.head(m.relu(m.a(x)))))
    paddle_qat.quantize(model, images(), recipe="tensorflow")
    assert activation_sites(model) == ["a:input", "relu6:output", "relu:output"]


@pytest.mark.parametrize(
    ("function", "layer"),
    [
        (lambda m, x: m.head(m.a(x) + paddle.sin(x)), "QuantizedAdd"),
        (lambda m, x: m.head(m.a(x) * functional.sigmoid(m.b(x))), "QuantizedMultiply"),
        (lambda m, x: m.wide(paddle.concat([m.a(x), x.sin()], 1)), "QuantizedConcat"),
        (lambda m, x: m.fc(x) @ m.fc2(x), "QuantizedMatmul"),
    ],
)
def test_the_plan_says_where_no_layer_produces_an_operand(function, layer):
    assert layer in skipped(paddle_qat.quantize(build(function), images()))[""]


def test_functional_layers_without_example_inputs():
    model = paddle_qat.quantize(build(lambda m, x: m.mm(m.add(m.a(x), x), x)))
    assert activation_sites(model) == [
        "a:input",
        "add:input",
        "add:input",
        "add:output",
        "mm:input",
        "mm:input",
    ]


def test_each_call_has_its_own_range():
    model = build(lambda m, x: m.head(m.relu(m.b(m.relu(m.a(x)) * 1000))))
    x = images()
    expected = model(x).numpy()
    paddle_qat.calibrate(paddle_qat.quantize(model, x), [x])
    assert relative_error(model.eval()(x).numpy(), expected) < 0.03


def test_a_site_on_a_sequential_is_no_stage_of_it():
    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    model, x = nn.Sequential(Residual(conv()), conv()), images()
    expected = model(x).numpy()
    paddle_qat.quantize(model, x)
    assert activation_sites(model) == ["0.0:output", "0:output", ":input"]
    assert (len(model), len(model[0])) == (2, 1)
    assert relative_error(model(x).numpy(), expected) < 0.03


def test_the_models_input_is_quantized_when_its_hooks_are_bypassed():
    x = images()
    model = paddle_qat.quantize(build(lambda m, x: m.a(x) + m.b(x)), x, activation_bits=3)
    paddle_qat.calibrate(model, [x]).eval()
    assert_same(model.forward(x).numpy(), model(x).numpy())


def test_rules_and_plugins_reach_every_site():
    model = build(lambda m, x: m.head(m.relu6(m.b(m.relu(m.a(x))) + x)))
    rules = [Rule("head", activation_bits=6), Rule(nn.ReLU, activation_bits=4)]
    paddle_qat.quantize(model, images(), act_preprocess_layer=PACT, rules=rules)
    sites = [site for site in report(model, "sites") if site["role"] != "weight"]
    assert {s["layer"]: s["bits"] for s in sites} == {"": 8, "relu": 4, "b": 8, "relu6": 6}
    assert {site["preprocess"] for site in sites} == {"PACT"}


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (Rule("b", skip=True), "a:input relu:output head:input"),
        (Rule("b", activation_bits=None), "a:input head:input"),
        (Rule("head", skip=True), "a:input relu:output"),
        (Rule("relu", skip=True), "a:input b:input relu6:output"),
    ],
    ids=str,
)
def test_scope_from_rules(rule, expected):
    model = build(lambda m, x: m.head(m.relu6(m.b(m.relu(m.a(x))))))
    assert activation_sites(paddle_qat.quantize(model, images(), rules=[rule])) == sorted(
        expected.split()
    )


def test_scope_from_a_sublayer():
    model, x = build(lambda m, x: m.head(m.block(m.a(x)))), images()
    paddle_qat.quantize(model.block, x)
    assert activation_sites(model) == ["block.relu:output", "block:input"]
    paddle_qat.quantize(model, x)
    assert activation_sites(model) == ["a:input", "block.relu:output", "block:input", "head:input"]
    assert np.isfinite(model(x).numpy()).all()


class ManyInputs(nn.Layer):
    def __init__(self):
        super().__init__()
        self.table, self.a, self.b = nn.Embedding(9, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.table.weight.stop_gradient = True

    def forward(self, ids, extras, *, residual=None, double=False):
        y = self.b(self.a(self.table(ids)) + extras["pair"][1])
        return y if residual is None else y + residual


def test_several_nested_keyword_and_integer_inputs():
    model, ids, x = ManyInputs(), np.array([[1, 2]]), np.random.randn(1, 2, 8)
    inputs = {"ids": ids, "extras": {"pair": (None, x)}, "residual": x * 2, "double": True}
    paddle_qat.quantize(model, inputs, act_quantize_layer=Spy, rules=[Rule("table", skip=True)])
    assert activation_sites(model) == [
        ":input",
        ":input",
        "a:input",
        "a:output",
        "b:input",
        "b:output",
    ]
    model(paddle.to_tensor(ids), {"pair": (None, tensor(x))})
    assert (
        sorted(len(spy.seen) for spy in model.sublayers() if isinstance(spy, Spy)) == [0] + [1] * 5
    )


def test_tracing_changes_nothing():
    def noisy(m, x):
        noise = paddle.rand([1]) + np.random.rand() + random.random()
        return m.head(m.bn(m.a(x)) * noise)

    def draws():
        return paddle.rand([1]).item(), np.random.rand(), random.random()

    model, x = build(noisy), images()
    model.bn._use_global_stats = False  # Its statistics move in eval mode too.
    model.head.eval()
    before = state_of(model)
    results = []
    for quantizes in (False, True):
        paddle.seed(1), np.random.seed(1), random.seed(1)
        if quantizes:
            with paddle.no_grad():
                paddle_qat.quantize(model, x)
        results.append(draws())
    assert results[0] == results[1]
    assert all((model.state_dict()[key].numpy() == value).all() for key, value in before.items())
    assert (model.training, model.bn.training, model.head.training) == (True, True, False)
    assert x.stop_gradient and all(p.grad is None for p in model.parameters())


def test_rejected_inputs_give_the_models_own_error():
    model = build(lambda m, x: m.head(m.bn(m.a(x))))
    before = structure_of(model), state_of(model)
    with pytest.raises(ValueError, match=r"(?s)channel.*example_inputs of shapes \[4, 3, 8, 8\]"):
        paddle_qat.quantize(model, images(channels=3))
    assert structure_of(model) == before[0]
    assert_state(model, before[1])


def test_an_unreached_layer_is_listed_and_quantizes_its_input():
    model = build(lambda m, x: m.a(x) + m.b(x) if m.training else m.a(x))
    paddle_qat.quantize(model, images())
    assert activation_sites(model) == ["a:input", "b:input"]
    assert "not reached" in skipped(model)["b"]


def repeated(m, x):
    for _ in range(m.repeats):
        x = m.relu(m.a(x))
    return m.head(x)


@pytest.mark.parametrize("repeats", [1, 3])
def test_another_number_of_calls_is_right_and_reported(repeats):
    model, x = build(repeated), images()
    model.repeats = 2
    paddle_qat.calibrate(paddle_qat.quantize(model, x), [x]).eval()
    expected = model(x).numpy()
    model.repeats = repeats
    with paddle_qat.disabled(model):
        in_float = model(x)
    with pytest.warns(UserWarning, match="'(a|relu)' has ranges for each of the 2 calls"):
        assert relative_error(model(x), in_float) < 0.05
    model.repeats = 2
    assert_same(model(x).numpy(), expected)


def test_another_branch_is_computed_and_reported():
    model, x = build(lambda m, x: m.head(m.relu(m.a(x)) if m.deep else m.b(x))), images()
    model.deep = False
    expected = model(x).numpy()
    model.deep = True
    paddle_qat.quantize(model, x)
    model.deep = False
    with pytest.warns(UserWarning, match="another branch.*'head'"):
        assert relative_error(model(x).numpy(), expected) < 0.03


def test_relu6_gradients_behind_a_quantizer(kernel):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU6(), nn.Linear(4, 1))
    model[0].weight.set_value(np.eye(4, dtype="float32"))
    model[2].weight.set_value(np.ones((4, 1), "float32"))
    x = tensor([[-1, 0.005, 5.999, 7]], True)
    paddle_qat.quantize(model, x, rules=[Rule("0", activation_bits=None)])
    model(x).backward()
    assert_close(x.grad, [[0, 1, 1, 0]])


def test_resnet18_folds_every_norm_and_has_every_add_on_a_grid(monkeypatch):
    model, x = paddle.vision.models.resnet18(), images(2, 3, 64)
    paddle_qat.quantize(model, x, activation_bits=4)
    assert len(report(model, "folds")) == 20
    assert skipped(model) == {}
    levels, add = [], paddle.Tensor.__add__

    def counting_add(left, right):
        if left.ndim == 4 and left.shape == getattr(right, "shape", None):
            levels.append(max(len(np.unique(side.numpy())) for side in (left, right)))
        return add(left, right)

    monkeypatch.setattr(paddle.Tensor, "__add__", counting_add)
    model(x)
    assert len(levels) == 8
    assert max(levels) <= 16


@pytest.mark.parametrize("family", FAMILIES)
def test_every_vision_family_takes_a_training_step(family):
    factory, size = FAMILIES[family]
    model = factory()
    x = paddle.randn([2, *size])
    with no_warnings():
        paddle_qat.quantize(model, x)
    first = next(layer for layer in model.sublayers() if isinstance(layer, nn.Conv2D))
    before = first.weight.numpy()
    sum(y.square().mean() for y in paddle.utils.flatten(model(x))).backward()
    paddle.optimizer.Adam(1e-3, parameters=model.parameters()).step()
    assert np.isfinite(first.weight.numpy()).all()
    assert (first.weight.numpy() != before).any()
