"""Following a BatchNorm that the user replaces after ``quantize``.

``convert_sync_batchnorm`` copies its parameters and sublayers to a new layer, but not its hooks or
attributes. Merging it by hand leaves an ``Identity`` in its place, or nothing.
"""

from __future__ import annotations

from collections.abc import Callable

from paddle import nn

from .._paddle.attributes import has_own, set_own
from .._paddle.layers import ignores_statistics, is_batch_norm, is_channel_last, is_stock_batch_norm
from .._runtime.site import Site
from ._batch_norm import QuantizedBatchNorm


class _Watch:
    def __init__(self, parent: nn.Layer, key: str) -> None:
        self._parent, self._key, self._norm = parent, key, parent._sub_layers[key]

    def __call__(self) -> str | None:
        """It keeps the old layer, to do the same again if its changes are rolled back."""
        old, new = self._norm, self._parent._sub_layers.get(self._key)
        if new is old:
            return None
        if new is not None and not has_own(new, "_ports"):
            self._move_sites(old, new)
        if not isinstance(old, QuantizedBatchNorm):
            return None
        fold = old._fold
        if not _is_alike(old, new):
            return None if fold is None else fold.undo("it was replaced, or merged by hand")
        set_own(QuantizedBatchNorm._wrap(new), _fold=fold, _freeze_at=old._freeze_at)
        if fold is not None:
            fold.norm = new
        return None

    def _move_sites(self, old: nn.Layer, new: nn.Layer) -> None:
        if has_own(old, "_ports"):
            old._ports.attach_as_hooks(new)
        is_container = isinstance(new, (nn.Sequential, nn.LayerList, nn.LayerDict))
        siblings = (layer for layer in self._parent.sublayers() if "weight_site" in dir(layer))
        keeper = next(siblings, new) if is_container else new
        for key, site in old._sub_layers.items():
            if isinstance(site, Site) and site not in keeper._sub_layers.values():
                keeper.add_sublayer(key if keeper is new else f"{self._key}_{key}", site)
                for layer in site.sublayers(include_self=True):
                    layer.training = self._parent.training


def _is_alike(old: nn.Layer, new: nn.Layer | None) -> bool:
    if new is None or not is_batch_norm(new):
        return False
    if new._mean is old._mean:
        return True
    has_same_axis = new._mean.shape == old._mean.shape and is_channel_last(new) == is_channel_last(
        old
    )
    return has_same_axis and is_stock_batch_norm(new) and not ignores_statistics(new)


def norm_watches(layers: dict[str, nn.Layer]) -> list[Callable[[], str | None]]:
    return [
        _Watch(parent, key)
        for parent in layers.values()
        for key, child in parent._sub_layers.items()
        if is_batch_norm(child)
    ]
