"""Embeddings, recurrent layers, attention, other convolutions, and padding masks."""

import copy
from collections import Counter

import numpy as np
import paddle
import pytest
from helpers import (
    Spy,
    assert_close,
    assert_same,
    assert_state,
    batch_norm,
    images,
    no_warnings,
    relative_error,
    report,
    skipped,
    state_of,
    tensor,
)
from paddle import nn

import paddle_qat
from paddle_qat import ImperativeQuantAware, Rule
from paddle_qat._runtime.site import Site
from paddle_qat.preprocess import PACT
from paddle_qat.quantizers import AqtGrid, Binary, GetBounds, Quantizer

OPERANDS = ("query", "key", "probability", "value")
ATTENTION = Rule(nn.MultiHeadAttention, activation_bits=8)


def rounded(weight, axis, top=7):
    step = (
        np.abs(weight).max(tuple(d for d in range(weight.ndim) if d != axis), keepdims=True) / top
    )
    return np.round(weight / step) * step


def weights_only(model, kind, **options):
    qat = ImperativeQuantAware(
        [kind], "channel_wise_abs_max", weight_bits=4, activation_bits=None, **options
    )
    return qat.quantize(model)


@pytest.mark.parametrize("rank", [1, 3])
@pytest.mark.parametrize("suffix", ["", "Transpose"])
def test_other_convolutions(rank, suffix):
    kind, x = f"Conv{rank}D{suffix}", paddle.randn([2, 4, *[5] * rank])
    layer = getattr(nn, kind)(4, 6, 3, groups=2)
    twin = copy.deepcopy(layer)
    twin.weight.set_value(rounded(layer.weight.numpy(), bool(suffix)))
    assert_close(weights_only(copy.deepcopy(layer), kind)(x).numpy(), twin(x).numpy(), atol=1e-5)

    model = nn.Sequential(layer, batch_norm(6, getattr(nn, f"BatchNorm{rank}D"))).eval()
    expected = model(x).numpy()
    paddle_qat.calibrate(paddle_qat.quantize(model, x), [x])
    assert len(report(model, "folds")) == 1
    assert 1e-4 < relative_error(model(x).numpy(), expected) < 0.02


def test_paddles_default_list_leaves_them_float_and_says_so():
    model = ImperativeQuantAware().quantize(nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4)))
    assert skipped(model) == {"0": "not in quantizable_layer_type"}


def test_embedding_known_answer():
    table = nn.Embedding(4, 3, sparse=True)
    table.weight.set_value(np.arange(4, dtype="float32").repeat(3).reshape(4, 3))
    paddle_qat.quantize(table)
    logits = table.attend(paddle.ones([1, 3]))
    assert_close(logits.numpy(), [[0, 3, 6, 9]])
    table(paddle.to_tensor([2, 2])).sum().backward()
    paddle.optimizer.SGD(1.0, parameters=[table.weight]).step()
    assert_same(table.weight.numpy()[:, 0], [0, 1, 0, 3])


def test_lookup_and_attend_share_one_rounding_and_the_weight_stays_readable():
    table = nn.Embedding(9, 6, padding_idx=0)
    table.weight.set_value(paddle.randn([9, 6]))
    weight, expected = table.weight.numpy(), rounded(table.weight.numpy(), 0)
    weights_only(table, "Embedding")
    assert_close(table(paddle.to_tensor([[3, 0]])).numpy(), [[expected[3], [0] * 6]])
    assert_close(table.attend(paddle.eye(6)).numpy(), expected.T)
    assert_same(table.weight.numpy(), weight)


@pytest.mark.parametrize("rules", [[], [Rule(nn.Embedding, activation_bits=8)]])
def test_the_transformer_recipe_leaves_the_query_float_unless_a_rule_names_it(rules):
    table = paddle_qat.quantize(nn.Embedding(4, 2), recipe="transformer", rules=rules)
    assert len(report(table, "sites")) == 1 + len(rules)


@pytest.mark.parametrize(("width", "unit"), [(128, "group of 64"), (100, "channel")])
def test_the_transformer_recipe_groups_a_table_where_it_can(width, unit):
    table = paddle_qat.quantize(nn.Embedding(4, width), recipe="transformer")
    assert unit in report(table, "sites")[0]["quantizer"]


def test_masked_queries_move_no_range():
    table = paddle_qat.quantize(nn.Embedding(4, 2))
    table.attend(tensor([[1, 2], [500, 500]]), paddle.to_tensor([True, False]))
    assert table.input_site_query.eval()(tensor([99])).item() == pytest.approx(2)


RECURRENT = {
    "LSTM": lambda: nn.LSTM(5, 6, 2, "bidirect"),
    "GRU": lambda: nn.GRU(5, 6, time_major=True),
    "SimpleRNN": lambda: nn.SimpleRNN(5, 6, 2),
    "LSTMCell": lambda: nn.RNN(nn.LSTMCell(5, 6)),
    "GRUCell": lambda: nn.BiRNN(nn.GRUCell(5, 6), nn.GRUCell(5, 6)),
    "SimpleRNNCell": lambda: nn.RNN(nn.SimpleRNNCell(5, 6)),
}


@pytest.mark.parametrize("kind", RECURRENT)
def test_recurrent_weights_and_their_gradients(kind):
    layer, twin, x = RECURRENT[kind](), RECURRENT[kind](), paddle.randn([3, 4, 5])
    pairs = list(zip(layer.parameters(), twin.parameters()))
    for own, other in pairs:
        other.set_value(rounded(own.numpy(), 0) if own.ndim == 2 else own.numpy())
    with no_warnings():
        weights_only(layer, kind)
    outputs = [each(x)[0] for each in (layer, twin)]
    for y in outputs:
        y.square().sum().backward()
    assert_close(outputs[0].numpy(), outputs[1].numpy())
    for own, other in pairs:
        assert_close(own.grad, other.grad, atol=1e-5)


@pytest.mark.parametrize("kind", RECURRENT)
@pytest.mark.parametrize("traced", [False, True])
def test_recurrent_activations_at_any_length(kind, traced):
    layer, x = RECURRENT[kind](), paddle.randn([3, 4, 5])
    longer = paddle.concat([x, x], 1)
    expected = layer(longer)[0].numpy()
    with no_warnings():
        paddle_qat.quantize(layer, x if traced else None, weight_bits=None)
        y = paddle_qat.calibrate(layer, [longer]).eval()(longer)[0]
    assert 1e-4 < relative_error(y.numpy(), expected) < 0.02
    inputs = sum(site["role"] == "input" for site in report(layer, "sites"))
    assert inputs == {"GRUCell": 4}.get(kind, 1 + kind.endswith("Cell"))
    assert ("states stay float" in skipped(layer).get("", "")) != kind.endswith("Cell")


def test_a_projected_lstm_runs_its_quantized_cells():
    layer, x = nn.LSTM(5, 6, proj_size=3), paddle.randn([3, 4, 5])
    expected = layer(x)[0].numpy()
    with no_warnings():
        paddle_qat.calibrate(paddle_qat.quantize(layer), [x]).eval()
    assert Counter(site["role"] for site in report(layer, "sites")) == {"weight": 3, "input": 2}
    assert 1e-4 < relative_error(layer(x)[0].numpy(), expected) < 0.05


def test_attention_operands():
    attention, x = nn.MultiHeadAttention(8, 2, need_weights=True), paddle.randn([2, 5, 8])
    mask = paddle.tril(paddle.ones([5, 5], "bool"))
    expected = [y.numpy() for y in attention(x, attn_mask=mask)]
    q, k, v = attention._prepare_qkv(x, x, x)
    rules = [Rule(name, act_quantize_layer=Spy) for name in OPERANDS] + [Rule("*_proj", skip=True)]
    paddle_qat.quantize(attention, rules=rules)
    for actual, wanted in zip(attention(x, attn_mask=mask), expected):
        assert_close(actual.numpy(), wanted)
    for name, wanted in zip(OPERANDS, (q / 2, k, expected[1], v)):
        assert_close(getattr(attention, name).output_site.quantizer.seen, [np.asarray(wanted)])


def test_operands_are_float_until_a_rule_names_them_and_probabilities_end_at_one():
    assert type(paddle_qat.quantize(nn.MultiHeadAttention(8, 2))) is nn.MultiHeadAttention
    attention = nn.MultiHeadAttention(8, 2, need_weights=True)
    paddle_qat.quantize(attention, rules=[Rule("probability", activation_bits=2)])
    weights = attention(paddle.randn([2, 3, 8]) * 3)[1].numpy()
    assert_close(np.unique(weights), [0, 1 / 3, 2 / 3, 1])
    assert not hasattr(attention, "query")


@pytest.mark.parametrize("recipe", ["default", "transformer"])
def test_cached_decoding_agrees_with_a_full_pass(recipe):
    decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 16), 2)
    target, memory = paddle.randn([2, 4, 8]), paddle.randn([2, 6, 8])
    inputs = target, memory, paddle.tril(paddle.ones([4, 4], "bool"))
    paddle_qat.quantize(decoder, inputs, recipe=recipe, rules=[ATTENTION])
    full = paddle_qat.calibrate(decoder, [inputs]).eval()(*inputs).numpy()
    with no_warnings():
        cache = decoder.gen_cache(memory)
        for step in range(4):
            y, cache = decoder(target[:, step : step + 1], memory, cache=cache)
            assert_close(y.numpy()[:, 0], full[:, step], atol=1e-4)


def quantize_calls(model, *inputs, monkeypatch):
    """How often each role's quantizers change a tensor in one pass."""
    counts, transform = Counter(), Quantizer.transform
    monkeypatch.setattr(Site, "_suits_fused_kernel", lambda self, x: False)

    def counting(self, x):
        y = transform(self, x)
        counts["weight" if self.site.role == "weight" else "activation"] += bool((y != x).any())
        return y

    monkeypatch.setattr(Quantizer, "transform", counting)
    model(*inputs)
    return counts["weight"], counts["activation"]


@pytest.mark.parametrize("weights", [None, 4])
@pytest.mark.parametrize("activations", [None, 4])
@pytest.mark.parametrize("operands", [(), ("query",), ("key", "value"), OPERANDS], ids="+".join)
def test_quantize_operations_in_a_transformer(weights, activations, operands, monkeypatch):
    model = nn.Transformer(8, 2, 2, 1, 16, 0.0)
    rules = [Rule(f"*.{name}", activation_bits=4) for name in operands]
    rules.append(Rule("decoder.layers.0.linear2", weight_bits=4, activation_bits=4))
    paddle_qat.quantize(model, weight_bits=weights, activation_bits=activations, rules=rules)
    counts = quantize_calls(
        model, paddle.randn([2, 5, 8]), paddle.randn([2, 3, 8]), monkeypatch=monkeypatch
    )
    linears, attentions = 2 * 6 + 10, 2 + 2
    assert counts == (
        linears if weights else 1,
        (linears if activations else 1) + attentions * len(operands),
    )


@pytest.mark.parametrize(
    ("settings", "traced", "expected"),
    [
        ({}, False, (21, 21)),
        ({"weight_bits": None}, False, (0, 21)),
        ({"activation_bits": None}, True, (21, 0)),
        ({}, True, (21, 1 + 17 + 8 + 3 + 1)),  # Input, ReLUs, branches, shortcuts, pooling.
        ({"weight_quantize_layer": Binary, "act_quantize_layer": Binary}, True, (21, 30)),
        (
            {"weight_bits": 1, "activation_bits": 1, "rules": [Rule("fc", skip=True)]},
            False,
            (20, 20),
        ),
    ],
)
def test_quantize_operations_in_a_resnet(settings, traced, expected, monkeypatch):
    model, x = paddle.vision.models.resnet18(num_classes=4), images(2, 3, 64)
    paddle_qat.quantize(model, x if traced else None, **settings)
    assert quantize_calls(model, x, monkeypatch=monkeypatch) == expected


def test_the_transformer_recipe_needs_no_data_and_keeps_tokens_apart():
    layer, x = nn.Linear(128, 4).eval(), paddle.randn([2, 3, 128])
    with no_warnings():
        y = paddle_qat.quantize(layer, x, recipe="transformer", weight_bits=4)(x)
    x[0, 0] *= 1000
    assert_close(layer(x).numpy()[:, 1:], y.numpy()[:, 1:])
    assert "group of 64" in report(layer, "sites")[0]["quantizer"]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"activation_bits": 4, "act_preprocess_layer": PACT(None)},
        {"act_quantize_layer": Quantizer(AqtGrid(8), GetBounds(), per_channel=True)},
    ],
    ids=["default", "learned", "GetBounds"],
)
@pytest.mark.parametrize("calibrates", [False, True])
def test_padded_positions_never_move_a_statistic(settings, calibrates):
    first = nn.Transformer(8, 2, 1, 1, 16, 0.0)
    source, target = paddle.randn([2, 5, 8]), paddle.randn([2, 3, 8])
    real_source, real_target = tensor([[1, 1, 1, 0, 0], [1] * 5]), tensor([[1, 1, 0], [1, 0, 0]])
    masks = [real.astype("bool")[:, None, None] for real in (real_source, real_target, real_source)]
    paddle_qat.quantize(first, rules=[ATTENTION], **settings)
    second = copy.deepcopy(first)
    for model, padding in ((first, 0), (second, 7)):
        inputs = [
            x + padding * paddle.randn(x.shape) * (1 - real[..., None])
            for x, real in ((source, real_source), (target, real_target))
        ]
        with (
            paddle_qat.padding_mask(model, real_source),
            paddle_qat.padding_mask(model.decoder, real_target, key_mask=real_source),
        ):
            paddle_qat.calibrate(model, [(*inputs, *masks)]) if calibrates else model(
                *inputs, *masks
            )
    assert_state(second, state_of(first))
    assert all(vars(layer).get("padding") is None for layer in first.sublayers())


def test_masks_for_channels_first_and_for_pooled_tensors():
    model = nn.Sequential(nn.Conv1D(2, 3, 1), nn.Flatten(), nn.Linear(12, 2))
    paddle_qat.quantize(model)
    with paddle_qat.padding_mask(model, np.array([[1, 1, 1, 0]])):
        model(tensor([[[1, 2, 3, 90], [0, 0, 0, 90]]]))
    assert model[0].input_site.eval()(tensor([99])).item() == pytest.approx(3)


@pytest.mark.parametrize("recipe", ["default", "transformer"])
def test_a_fully_masked_batch_and_zero_rows_stay_finite(recipe):
    layer = paddle_qat.quantize(
        nn.TransformerEncoderLayer(8, 2, 16), recipe=recipe, rules=[ATTENTION]
    )
    with paddle_qat.padding_mask(layer, paddle.zeros([2, 3])):
        assert np.isfinite(layer(paddle.randn([2, 3, 8]) * tensor([[[1], [0], [1]]])).numpy()).all()


def test_a_mask_that_does_not_fit_is_refused():
    model = paddle_qat.quantize(nn.Sequential(nn.Linear(8, 8)))
    with (
        pytest.raises(ValueError, match=r"\[2, 4\] does not fit the input of '0'"),
        paddle_qat.padding_mask(model, paddle.ones([2, 4])),
    ):
        model(paddle.randn([2, 3, 8]))
    with (
        pytest.raises(ValueError, match="additive"),
        paddle_qat.padding_mask(model, tensor([[0, -1e9]])),
    ):
        pass
