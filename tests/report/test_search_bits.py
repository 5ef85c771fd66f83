import copy
import itertools

import numpy as np
import paddle
import pytest
from helpers import Net, assert_state, mlp, relative_error, state_of, structure_of
from paddle import nn

import paddle_qat
from paddle_qat import Rule, search_bits
from paddle_qat._report.knapsack import least_harm


def applied(model, rules):
    return paddle_qat.quantize(copy.deepcopy(model), activation_bits=None, rules=rules).eval()


def bits_by_layer(model, rules):
    sites = paddle_qat.summary(applied(model, rules)).to_dict()["sites"]
    return {site["layer"]: site["bits"] for site in sites}


def branches(loud):
    def forward(m, x):
        return sum(m.parts[i](x) * (20 if i == loud else 1) for i in range(3))

    return Net(forward, parts=nn.LayerList(nn.Linear(16, 16) for _ in range(3)))


@pytest.mark.parametrize("loud", range(3))
def test_the_sensitive_layer_gets_the_bits_and_uniform_is_beaten(loud):
    model, x, unseen = branches(loud), paddle.randn([64, 16]), paddle.randn([64, 16])
    rules = search_bits(model, [x], average_weight_bits=4)
    bits = bits_by_layer(model, rules)
    assert max(bits, key=bits.get) == f"parts.{loud}"
    searched, uniform = (
        relative_error(applied(model, r)(unseen), model(unseen))
        for r in (rules, [Rule("*", weight_bits=4)])
    )
    assert searched < uniform / 2


@pytest.mark.parametrize("budget", [1, 1.5, 2.3, 3, 7.9, 8, 11.5, 40])
def test_pasted_rules_fit_the_budget(budget):
    model, x = mlp(), paddle.randn([16, 6])
    rules = eval(repr(search_bits(model, iter([x, x]), average_weight_bits=budget)))
    cost = paddle_qat.summary(applied(model, rules), [x]).to_dict()["cost"]
    assert min(budget, 16) - 1 < cost["average_weight_bits"] <= budget


def test_the_model_random_state_and_generated_names_stay_as_they_were():
    model, x = nn.Sequential(mlp(), nn.BatchNorm1D(3), nn.Dropout()), paddle.randn([16, 6])
    state, structure = state_of(model), structure_of(model)
    paddle.seed(1)
    expected, number = paddle.rand([1]).item(), paddle.utils.unique_name.generate("learned")
    paddle.seed(1)
    search_bits(model, [x], average_weight_bits=3)
    assert paddle.rand([1]).item() == expected
    assert paddle.utils.unique_name.generate("learned") == f"learned_{int(number[8:]) + 1}"
    assert_state(model, state)
    assert structure_of(model) == structure


def test_tied_layers_get_the_same_bits():
    model = branches(loud=0)
    model.parts[2].weight = model.parts[0].weight
    bits = bits_by_layer(model, search_bits(model, [paddle.randn([32, 16])], average_weight_bits=4))
    assert bits["parts.0"] == bits["parts.2"] == 8 - bits["parts.1"] > 4


def test_a_layer_that_never_runs_is_not_starved():
    model = branches(loud=0)
    model.auxiliary = nn.Linear(16, 16)
    with pytest.warns(UserWarning, match="'auxiliary' did not change the output"):
        rules = search_bits(model, [paddle.randn([32, 16])], average_weight_bits=4)
    assert bits_by_layer(model, rules)["auxiliary"] == 4


def test_names_with_glob_characters_match_only_themselves():
    model = nn.Sequential(("a", nn.Linear(6, 64)), ("*", nn.Linear(64, 1)))
    rules = search_bits(model, [paddle.randn([32, 6])], average_weight_bits=3.5)
    bits = bits_by_layer(model, rules)
    assert bits["a"] == 3 < bits["*"]


@pytest.mark.parametrize(
    ("budget", "error", "message"),
    [
        (0.5, ValueError, "smallest possible average is 1"),
        (np.nan, ValueError, "finite number"),
        ("4", TypeError, "average_weight_bits"),
    ],
)
def test_bad_budgets(budget, error, message):
    with pytest.raises(error, match=message):
        search_bits(mlp(), [paddle.ones([1, 6])], average_weight_bits=budget)


def test_bad_models_and_batches():
    model, x = mlp(), paddle.ones([1, 6])
    structure = structure_of(model)
    with pytest.raises(ValueError, match="batches is empty"):
        search_bits(model, iter([]), average_weight_bits=4)
    assert structure_of(model) == structure
    with pytest.raises(ValueError, match="nothing to quantize"):
        search_bits(nn.ReLU(), [x], average_weight_bits=4)
    with pytest.raises(ValueError, match="needs a float model"):
        search_bits(paddle_qat.quantize(model), [x], average_weight_bits=4)


@pytest.mark.parametrize("seed", range(5))
def test_the_knapsack_agrees_with_trying_everything(seed):
    rng = np.random.default_rng(seed)
    options = [[(n * bits, rng.random()) for bits in (1, 2, 3, 4)] for n in rng.integers(1, 50, 5)]
    budget = sum(item[1][0] for item in options)
    fitting = (p for p in itertools.product(*options) if sum(size for size, _ in p) <= budget)
    best = min(fitting, key=lambda plan: sum(harm for _, harm in plan))
    assert tuple(item[i] for item, i in zip(options, least_harm(options, budget))) == best


def test_embeddings_and_recurrent_layers_are_searched():
    model = Net(
        lambda m, x: m.head(m.lstm(m.table(x))[0]),
        table=nn.Embedding(20, 8),
        lstm=nn.LSTM(8, 8),
        head=nn.Linear(8, 4),
    )
    x = paddle.randint(0, 20, [4, 6])
    rules = search_bits(model, [x], average_weight_bits=3.5)
    quantized = paddle_qat.quantize(model, activation_bits=None, rules=rules)
    assert len(rules) == 3
    assert 3 < paddle_qat.summary(quantized, [x]).to_dict()["cost"]["average_weight_bits"] <= 3.5
