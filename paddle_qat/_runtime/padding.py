"""Padding masks: padded positions are quantized like the others, but move no statistic."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from .._checks import check_model
from .._paddle.attributes import pop_own, set_own
from .._plugin import Plugin, SiteInfo

_KEY_SIDE = ("k_proj", "v_proj", "key", "value")


@contextmanager
def padding_mask(model: nn.Layer, mask: Any, key_mask: Any = None) -> Iterator[nn.Layer]:
    """A context in which padded positions of the model's activations move no range.

    A context on a part of the model overrides one on the whole, as an encoder and a decoder need.

    Args:
        mask: ``[batch, length]``, true or 1 where a position is real. Tensors without a length
            axis, such as a pooled ``[batch, width]``, are left whole.
        key_mask: The same for keys and values, where they are another sequence than the queries:
            the encoder's output in cross-attention, or all positions so far in cached decoding.

    Examples:
        >>> model = paddle.nn.Sequential(paddle.nn.Embedding(9, 4), paddle.nn.Linear(4, 2))
        >>> token_ids = paddle.to_tensor([[5, 3, 0, 0]])
        >>> with padding_mask(paddle_qat.quantize(model), token_ids != 0):
        ...     scores = model(token_ids)
    """
    check_model(model)
    own = _as_mask("mask", mask)
    others = [] if key_mask is None else [_as_mask("key_mask", key_mask)]
    with ExitStack() as stack:
        stack.enter_context(masking([model], [own]))
        for name, layer in model.named_sublayers(include_self=True):
            if isinstance(layer, nn.MultiHeadAttention):
                masks = [own, *others] if name.endswith("self_attn") else [*others, own]
                parts = [layer._sub_layers[key] for key in _KEY_SIDE if key in layer._sub_layers]
                stack.enter_context(masking(parts, masks))
        yield model


def _as_mask(name: str, mask: Any) -> Tensor:
    if not isinstance(mask, (Tensor, np.ndarray, list)):
        raise TypeError(f"{name} must be a tensor of shape [batch, length], got {mask!r}.")
    mask = mask if isinstance(mask, Tensor) else paddle.to_tensor(mask)
    if mask.dtype != paddle.bool and bool(((mask != 0) & (mask != 1)).any()):
        raise ValueError(
            f"{name} must be true or 1 for real positions and false or 0 for padding, not an "
            "additive attention mask or token ids. Pass, for example, token_ids != padding_id."
        )
    return mask.astype("bool")


@contextmanager
def masking(layers: Iterable[nn.Layer], masks: Sequence[Tensor]) -> Iterator[None]:
    """Give the activation plug-ins in ``layers`` the first of ``masks`` that fits their tensor."""
    plugins = [
        plugin
        for layer in (layers if masks else ())
        for plugin in layer.sublayers(include_self=True)
        if isinstance(plugin, Plugin) and (plugin.site is None or plugin.site.role != "weight")
    ]
    before = [plugin.padding for plugin in plugins]
    for plugin in plugins:
        set_own(plugin, padding=functools.partial(_fitted, plugin.site, masks))
    try:
        yield
    finally:
        for plugin, padding in zip(plugins, before):
            pop_own(plugin, "padding")
            if padding is not None:
                set_own(plugin, padding=padding)


def _fitted(site: SiteInfo | None, masks: Sequence[Tensor], x: Tensor) -> Tensor | None:
    shape = list(x.shape)
    for mask in masks:
        sizes = list(mask.shape)
        spread = sizes + [1] * (x.ndim - mask.ndim)
        if mask.ndim == 2 and x.ndim > 2 and site is not None:
            if site.has_heads:  # [batch, heads, length, width]
                spread = [sizes[0], 1, sizes[1], 1]
            elif site.channel_axis == 1 and x.ndim == 3:  # [batch, channels, length]
                spread = [sizes[0], 1, sizes[1]]
        elif mask.ndim == x.ndim == 2 and site is not None and sizes[1] != 1:
            if shape[0] == sizes[0]:  # No length axis.
                return None
            spread = [sizes[0] * sizes[1], 1]
        if len(spread) == x.ndim and all(n in (1, m) for n, m in zip(spread, shape)):
            return mask.reshape(spread).astype("bool")
    raise ValueError(
        f"The padding mask of shape {' or '.join(str(list(mask.shape)) for mask in masks)} does "
        f"not fit {site or 'the tensor'}, which has shape {shape}. Give each part of the model "
        "its own padding_mask, and the keys of another sequence a key_mask."
    )


def real_positions(model: nn.Layer, output: Tensor) -> np.ndarray | bool:
    """Which elements of an output are no padding, by the mask of the model's last layers."""
    layers = (x for x in reversed(model.sublayers()) if isinstance(x, Plugin) and x.padding)
    try:
        keep = next((x.padding(output) for x in layers if x.padding), None)
    except ValueError:  # The output has another length than the masked tensors.
        return True
    return True if keep is None else keep.numpy()
