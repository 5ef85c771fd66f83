"""The private names that pickles of earlier releases hold, where those have changed since."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from ..wrappers._merged import MergedConv2D, ReparamConv, ReparamWatch

_MODULES = {
    "_config.recipes": "_recipes",
    "_runtime.banking": "_runtime.batching",
    "quantizers._window": "quantizers._saturation",
    "wrappers._host": "wrappers._interceptor",
    "wrappers._passes": "_runtime.passes",
    "wrappers._ports": "_runtime.ports",
    "wrappers._site": "_runtime.site",
    "wrappers._sync": "_runtime.sync",
    "wrappers._twins": "wrappers._proxies",
}
_NAMES = {
    "_runtime.affine:Term": "_runtime.affine:AffineOp",
    "_runtime.batching:Banking": "_runtime.batching:RangeBatching",
    "_runtime.steps:Step": "_runtime.steps:OpQuantSpec",
    "quantizers._quantizer:Notice": "quantizers._quantizer:WarnOnce",
    "quantizers._saturation:Window": "quantizers._saturation:SaturationBounds",
    "wrappers._batch_norm:Handover": "wrappers._batch_norm:FoldedOutput",
    "wrappers._batch_norm:_hold": "_paddle.layers:_hold",
    "wrappers._interceptor:Host": "wrappers._interceptor:OpInterceptor",
    "wrappers._merged:HeirWatch": "wrappers._merged:ReparamWatch",
    "wrappers._merged:_Heir": "wrappers._merged:ReparamConv",
}
_ATTRIBUTES = {
    MergedConv2D: {"_heir": "_reparam_conv"},
    ReparamConv: {"_estate": "_merged_from"},
    ReparamWatch: {"_host": "_parent", "_twin": "_proxy"},
}


def _module(name: str) -> Any:
    return importlib.import_module(f"paddle_qat.{name}")


def _renaming(names: dict[str, str]) -> Any:
    def set_state(self: Any, state: dict[str, Any]) -> None:
        vars(self).update({names.get(key, key): value for key, value in state.items()})

    return set_state


def keep_old_names() -> None:
    sys.modules.update({f"paddle_qat.{old}": _module(new) for old, new in _MODULES.items()})
    for old, new in _NAMES.items():
        (module, name), (source, present) = old.split(":"), new.split(":")
        setattr(_module(module), name, getattr(_module(source), present))
    for cls, names in _ATTRIBUTES.items():
        cls.__setstate__ = _renaming(names)  # type: ignore[attr-defined]
