"""What a call of ``quantize`` was asked and what it added, so that it can be made again."""

from __future__ import annotations

import pickle
from typing import Any, NamedTuple

from paddle import nn

from .._paddle.attributes import pop_own
from .._paddle.hooks import HOOK_TABLES
from .._paddle.snapshot import set_class
from ..wrappers._base import Wrapper
from .planner import Request
from .scope import named_layers

_TABLES = ("__dict__", "_sub_layers", *HOOK_TABLES)


class Contents(NamedTuple):
    is_wrapped: bool
    keys: tuple[frozenset[Any], ...]
    """For each of a layer's tables."""


def contents_of(model: nn.Layer) -> dict[str, Contents]:
    return {
        name: Contents(isinstance(x, Wrapper), tuple(frozenset(getattr(x, t)) for t in _TABLES))
        for name, x in named_layers(model).items()
    }


class Origin:
    def __init__(
        self, request: Request, had_examples: bool, before: dict[str, Contents], model: nn.Layer
    ) -> None:
        self.request: Request | None = request
        self.had_examples = had_examples
        self._added: dict[str, Contents] = {}
        for name, now in contents_of(model).items():
            if (then := before.get(name)) is not None and now != then:
                keys = tuple(new - old for new, old in zip(now.keys, then.keys))
                self._added[name] = Contents(now.is_wrapped and not then.is_wrapped, keys)

    def undo(self, model: nn.Layer) -> None:
        """Make ``model`` float again. Its own parameters stay as they are."""
        for name, layer in named_layers(model).items():
            if (added := self._added.get(name)) is None:
                continue
            for table, keys in zip(_TABLES, added.keys):
                for key in keys:
                    getattr(layer, table).pop(key, None)
            if added.is_wrapped and isinstance(layer, Wrapper):
                set_class(layer, layer._float_class)
        pop_own(model, "_origin")

    def __deepcopy__(self, memo: Any) -> Origin:
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A lambda among the settings must not keep the model from being pickled."""
        try:
            pickle.dumps(self.request)
        except (AttributeError, TypeError, pickle.PicklingError):
            return vars(self) | {"request": None}
        return vars(self)
