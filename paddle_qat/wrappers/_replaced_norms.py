"""Carrying sites and folds over when ``convert_sync_batchnorm`` replaces a BatchNorm.

It copies a layer's parameters and sublayers to a new layer, but not its hooks or attributes.
"""

from __future__ import annotations

from collections.abc import Callable

from paddle import nn

from ._batch_norm import QuantizedBatchNorm, is_batch_norm


class _Watch:
    def __init__(self, parent: nn.Layer, key: str) -> None:
        self._parent, self._key, self._norm = parent, key, parent._sub_layers[key]

    def __call__(self) -> None:
        old, new = self._norm, self._parent._sub_layers.get(self._key)
        if new is old or not is_batch_norm(new) or new._mean is not old._mean:
            return
        if "_ports" in vars(old) and "_ports" not in vars(new):
            old._ports.attach_as_hooks(new)
        if isinstance(old, QuantizedBatchNorm):
            QuantizedBatchNorm._wrap(new).__dict__.update(
                _fold=old._fold, _freeze_at=old._freeze_at
            )
            if old._fold is not None:
                old._fold.norm = new


def norm_watches(layers: dict[str, nn.Layer]) -> list[Callable[[], None]]:
    return [
        _Watch(parent, key)
        for parent in layers.values()
        for key, child in parent._sub_layers.items()
        if is_batch_norm(child)
    ]
