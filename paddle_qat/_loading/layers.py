"""The stock layer for an op on saved parameters, so that rules and plug-ins can name it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import paddle
from paddle import nn

from .operands import Literal, Saved, Tensors, Unloadable


class Match(NamedTuple):
    weight: Saved | None
    """What the layer is named after."""
    arguments: list[Any]
    build: Callable[[Saved | None], nn.Layer]
    """Makes the layer, with that bias."""
    bias_shape: tuple[int, ...] | None = None
    """That of an addend which can become its bias."""


def _zeros(is_present: Any = True) -> Any:
    """A random start would draw from the user's seed."""
    return nn.initializer.Constant(0.0) if is_present else False


def _flat(bias: Saved | None) -> Saved | None:
    return bias and Saved(bias.name, (max(bias.shape),))


def _convolution(op: str, reads: list[Any], given: dict[str, Any], saved: Tensors) -> Match | None:
    x, weight, *sizes = reads
    rank, is_transposed = 3 if "3d" in op else 2, op.endswith("transpose")
    if not saved.is_weight(weight, rank + 2):
        return None
    groups, layout = given["groups"], given["data_format"]
    is_last = layout.endswith("C")
    layout = ("N{}C" if is_last else "NC{}").format("DHW"[-rank:])
    inputs, outputs = (weight.shape[1] * groups, weight.shape[0])[:: -1 if is_transposed else 1]
    algorithm = given["padding_algorithm"]
    options = {
        "stride": given["strides"],
        "padding": given["paddings"] if algorithm == "EXPLICIT" else algorithm,
        "dilation": given["dilations"],
        "groups": groups,
        "data_format": layout,
    }
    size = sizes[0] if sizes else given.get("output_size")
    size = size.values.tolist() if isinstance(size, Literal) else size
    if is_transposed and not size:
        options["output_padding"] = given["output_padding"] or 0

    def build(bias: Saved | None) -> nn.Layer:
        stock = getattr(nn, f"Conv{rank}D{'Transpose' * is_transposed}")
        attributes = {"weight_attr": _zeros(), "bias_attr": _zeros(bias)}
        layer = stock(inputs, outputs, list(weight.shape[2:]), **options, **attributes)
        return saved.fill(layer, weight=weight, bias=_flat(bias))

    shape = (outputs,) if is_last else (outputs, *[1] * rank)
    return Match(weight, [x, size] if size else [x], build, shape)


def _linear(op: str, reads: list[Any], given: dict[str, Any], saved: Tensors) -> Match | None:
    x, weight = reads
    if not saved.is_weight(weight, 2) or given["transpose_x"] or given["transpose_y"]:
        return None

    def build(bias: Saved | None) -> nn.Layer:
        layer = nn.Linear(*weight.shape, _zeros(), _zeros(bias))
        return saved.fill(layer, weight=weight, bias=_flat(bias))

    return Match(weight, [x], build, weight.shape[1:])


def _batch_norm(op: str, reads: list[Any], given: dict[str, Any], saved: Tensors) -> Match | None:
    x, mean, variance, weight, bias = reads
    if not all(saved.is_weight(each, 1) for each in reads[1:] if each is not None):
        return None
    is_last = given["data_format"].endswith("C") and given["rank"] > 2
    layouts = {2: "NCL", 3: "NCL", 4: "NCHW", 5: "NCDHW"}
    layout = f"N{layouts[given['rank']][2:]}C" if is_last else layouts[given["rank"]]
    has_statistics = given["use_global_stats"] or (
        given["is_test"] and not given["trainable_statistics"]
    )

    def build(_: Saved | None) -> nn.Layer:
        layer = getattr(nn, f"BatchNorm{len(layout) - 2}D")(
            mean.shape[0],
            given["momentum"],
            given["epsilon"],
            *(None if each else False for each in (weight, bias)),
            data_format=layout,
            use_global_stats=None if has_statistics else False,
        )
        return saved.fill(layer, weight=weight, bias=bias, _mean=mean, _variance=variance)

    return Match(weight or mean, [x], build)


def _layer_norm(op: str, reads: list[Any], given: dict[str, Any], saved: Tensors) -> Match | None:
    x, weight, bias = reads
    is_last_axis = given["begin_norm_axis"] == given["rank"] - 1
    if not (is_last_axis and saved.is_weight(weight, 1) and saved.is_weight(bias, 1)):
        return None

    def build(_: Saved | None) -> nn.Layer:
        return saved.fill(nn.LayerNorm(weight.shape[0], given["epsilon"]), weight=weight, bias=bias)

    return Match(weight, [x], build)


def _embedding(op: str, reads: list[Any], given: dict[str, Any], saved: Tensors) -> Match | None:
    ids, weight = reads
    if not saved.is_weight(weight, 2):
        return None

    def build(_: Saved | None) -> nn.Layer:
        padding = given["padding_idx"] if given["padding_idx"] >= 0 else None
        layer = nn.Embedding(*weight.shape, padding_idx=padding, weight_attr=_zeros())
        return saved.fill(layer, weight=weight)

    return Match(weight, [ids], build)


def _dropout(op: str, reads: list[Any], given: dict[str, Any], saved: Tensors) -> Match | None:
    rate = reads[-1].values.item() if isinstance(reads[-1], Literal) else given.get("p")
    if rate is None or not given["is_test"]:
        return None
    mode = "upscale_in_train" if given["mode"] == "upscale_in_train" else "downscale_in_infer"
    return Match(None, reads[:1], lambda _: nn.Dropout(rate, mode=mode))


def _recurrent(op: str, reads: list[Any], given: dict[str, Any], saved: Tensors) -> Match | None:
    x, states, arrays, lengths = reads[:4]
    if not all(isinstance(each, Saved) for each in arrays):
        raise Unloadable("its weights are computed")
    mode = given["mode"]
    options = {"activation": mode.removeprefix("RNN_").lower()} if "RNN" in mode else {}

    def build(_: Saved | None) -> nn.Layer:
        layer = {"LSTM": nn.LSTM, "GRU": nn.GRU}.get(mode, nn.SimpleRNN)(
            arrays[0].shape[1],
            given["hidden_size"],
            given["num_layers"],
            "bidirect" if given["is_bidirec"] else "forward",
            time_major=True,
            dropout=given["dropout_prob"],
            weight_ih_attr=_zeros(),
            weight_hh_attr=_zeros(),
            bias_ih_attr=_zeros(),
            bias_hh_attr=_zeros(),
            **options,
        )
        with paddle.no_grad():  # The op lists all weights and then all biases, as the layer does.
            for parameter, each in zip(layer._all_weights, arrays):
                parameter.set_value(saved.array(each))
        return layer

    return Match(arrays[0], [x, states if mode == "LSTM" else states[0], lengths], build)


MATCHERS: dict[str, Callable[[str, list[Any], dict[str, Any], Tensors], Match | None]] = {
    **dict.fromkeys(("conv2d", "depthwise_conv2d", "conv3d"), _convolution),
    **dict.fromkeys(
        ("conv2d_transpose", "depthwise_conv2d_transpose", "conv3d_transpose"), _convolution
    ),
    "matmul": _linear,
    "batch_norm": _batch_norm,
    "layer_norm": _layer_norm,
    "embedding": _embedding,
    "dropout": _dropout,
    "rnn": _recurrent,
}
