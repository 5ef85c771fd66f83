import paddle
import pytest
from helpers import Net, conv, images
from paddle import nn

import paddle_qat
from paddle_qat import Rule
from paddle_qat.wrappers import QuantizedMatmul


def cost_of(model, *batches):
    return paddle_qat.summary(model, list(batches)).to_dict()["cost"]


def parts(cost):
    return {
        (row["layer"], row["part"]): (row["multiplications"], row["input_bits"], row["weight_bits"])
        for row in cost["layers"]
    }


@pytest.mark.parametrize("shapes", [[[1, 8]], [[5, 8], [2, 8]], [[8]]])
def test_known_answer_whatever_the_batch_size(shapes):
    model = paddle_qat.quantize(nn.Linear(8, 2), weight_bits=4, activation_bits=2)
    cost = cost_of(model, *map(paddle.randn, shapes))
    assert [cost["compute"], cost["linear_compute"], cost["memory"]] == [128, 64, 64]
    ratios = [cost["compute_ratio"], cost["linear_compute_ratio"], cost["memory_ratio"]]
    assert ratios == [1 / 32, 1 / 4, 1 / 4]


def test_float_operands_count_as_sixteen_bits():
    model = nn.Sequential(nn.Linear(8, 2), nn.Linear(2, 3))
    assert cost_of(model, paddle.randn([4, 8]))["compute_ratio"] == 1
    paddle_qat.quantize(model, weight_bits=5, activation_bits=None, rules=[Rule("1", skip=True)])
    cost = cost_of(model, paddle.randn([4, 8]))
    assert cost["compute"] == 16 * 16 * 5 + 6 * 16 * 16
    assert cost["linear_compute"] == 22 * 16
    assert cost["memory"] == 16 * 5 + 6 * 16


def test_a_model_without_weights_has_memory_ratio_one():
    cost = cost_of(nn.ReLU(), paddle.randn([2, 3]))
    assert (cost["memory"], cost["memory_ratio"], cost["layers"]) == (0, 1, [])


@pytest.mark.parametrize(
    ("build", "shape", "expected"),
    [
        (lambda: conv(4, 6, stride=2), [2, 4, 8, 8], 16 * 9 * 4 * 6),
        (lambda: conv(4, 6, groups=2), [2, 4, 8, 8], 64 * 9 * 4 * 6 // 2),
        (lambda: conv(4, 6, data_format="NHWC"), [2, 8, 8, 4], 64 * 9 * 4 * 6),
        (lambda: nn.Conv2DTranspose(4, 6, 3, stride=2, groups=2), [2, 4, 8, 8], 64 * 9 * 4 * 3),
        (lambda: nn.Conv1D(4, 6, 3), [2, 4, 10], 8 * 3 * 4 * 6),
        (lambda: nn.Linear(4, 6), [2, 7, 4], 7 * 4 * 6),
        (lambda: nn.GRUCell(4, 6), [2, 4], 18 * (4 + 6)),
        (lambda: nn.LSTM(4, 6, direction="bidirect"), [2, 7, 4], 2 * 7 * 24 * (4 + 6)),
        (lambda: nn.RNN(nn.LSTMCell(4, 6)), [2, 7, 4], 7 * 24 * (4 + 6)),
    ],
)
def test_multiplications(build, shape, expected):
    layer = build()
    weights = sum(p.size for p in layer.parameters() if p.ndim > 1)
    cost = cost_of(Net(lambda m, x: m.layer(x), layer=layer), paddle.randn(shape))
    assert (cost["multiplications"], cost["weights"]) == (expected, weights)


def test_a_lookup_takes_memory_but_no_multiplications():
    cost = cost_of(nn.Embedding(10, 4), paddle.randint(0, 10, [2, 5]))
    assert (cost["compute"], cost["memory"]) == (0, 40 * 16)


def test_input_bits_come_from_the_site_upstream():
    model, x = nn.Sequential(conv(), nn.ReLU(), nn.MaxPool2D(2), conv()), images()
    paddle_qat.quantize(model, x, rules=[Rule("3", activation_bits=3)])
    assert [bits for _, bits, _ in parts(cost_of(model, x)).values()] == [8, 3]


def test_repeated_and_tied_weights_are_stored_once():
    model = Net(lambda m, x: m.b(m.a(m.a(x))), a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    model.b.weight = model.a.weight
    cost = cost_of(paddle_qat.quantize(model), paddle.randn([2, 4]))
    assert (cost["multiplications"], cost["memory"]) == (3 * 16, 16 * 8)


def test_both_attention_matmuls_count():
    attention, query, memory = (
        nn.MultiHeadAttention(8, 2),
        *map(paddle.randn, ([3, 5, 8], [3, 7, 8])),
    )
    found = parts(cost_of(attention, (query, memory, memory)))
    assert found["", "query x key"] == found["", "probability x value"] == (5 * 7 * 8, 16, 16)
    cache = attention.gen_cache(memory, memory, type=attention.StaticCache)
    cached = Net(lambda m, x: m.attention(x, cache=cache), attention=attention)
    assert parts(cost_of(cached, query))["attention", "query x key"][0] == 5 * 7 * 8


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("matmul", [QuantizedMatmul, nn.quant.matmul])
def test_matmul_layers_count_with_their_operands_bits(matmul, traced):
    def forward(m, x):
        return m.product(m.a(x), m.b(x).transpose([0, 2, 1]), transpose_x=False)

    model, x = (
        Net(forward, a=nn.Linear(4, 6), b=nn.Linear(4, 6), product=matmul()),
        paddle.randn([2, 5, 4]),
    )
    paddle_qat.calibrate(paddle_qat.quantize(model, x if traced else None, activation_bits=6), [x])
    cost = cost_of(model, x)
    assert parts(cost)["product", "matmul"] == (5 * 5 * 6, 6, 6)
    assert cost["memory"] == 2 * 24 * 8


def test_more_than_sixteen_bits_is_refused():
    class Wide(nn.Identity):
        bits = 32

    model = paddle_qat.quantize(nn.Sequential(nn.Linear(2, 2)), weight_quantize_layer=Wide)
    with pytest.raises(ValueError, match="'0' has 32 bits"):
        cost_of(model, paddle.randn([1, 2]))


def test_attention_operands_count_with_their_own_bits():
    model, x = Net(lambda m, x: m.mha(x), mha=nn.MultiHeadAttention(8, 2)), paddle.randn([3, 5, 8])
    rules = [Rule(f"mha.{name}", activation_bits=4) for name in ("query", "probability")]
    paddle_qat.quantize(model, rules=[*rules, Rule("mha.key", activation_bits=6)])
    found = parts(cost_of(model, x))
    assert found["mha", "query x key"] == (5 * 5 * 8, 4, 6)
    assert found["mha", "probability x value"] == (5 * 5 * 8, 4, 16)


def test_a_fused_recurrent_layer_has_float_states_and_a_cell_does_not():
    x, settings = paddle.randn([2, 7, 4]), {"weight_bits": 4, "activation_bits": 6}
    data = paddle_qat.summary(paddle_qat.quantize(nn.GRU(4, 4, 2), **settings), [x]).to_dict()
    assert list(parts(data["cost"]).values()) == [(7 * 48, 6, 4)] + [(7 * 48, 16, 4)] * 3
    assert data["cost"]["memory"] == 4 * 48 * 4
    assert [row["layer"] for row in data["skipped"]] == [""]
    assert not any(site["read_in_float"] for site in data["sites"])
    looped = paddle_qat.quantize(nn.RNN(nn.GRUCell(4, 4)), **settings)
    assert list(parts(cost_of(looped, x)).values()) == [(7 * 48, 6, 4)] * 2


def test_a_tied_head_multiplies_but_is_stored_once():
    model = Net(lambda m, x: m.table.attend(m.table(x)), table=nn.Embedding(10, 4))
    cost = cost_of(paddle_qat.quantize(model, weight_bits=4), paddle.randint(0, 10, [2, 5]))
    assert (parts(cost)["table", "attend"], cost["memory"]) == ((5 * 40, 8, 4), 40 * 4)
