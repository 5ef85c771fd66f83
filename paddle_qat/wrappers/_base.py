"""How a layer becomes a wrapper and stays the user's layer.

A layer is wrapped by changing its class, so every name, container, hook and tie that refers to it
holds. A user's subclass gets a generated class that derives from the wrapper and from theirs.
Paddle's ``to_static`` rewrites ``super()`` to ``super(self.__class__, self)``, which would recurse
in such a class; so its ``__class__`` answers with the user's class.
"""

from __future__ import annotations

from typing import Any, ClassVar

from paddle import nn

from .._paddle.compiling import traceable
from .._paddle.snapshot import set_class

_ABSENT = object()
_GENERATED: dict[tuple[type, type], type] = {}


class Wrapper(nn.Layer):
    _float_class: ClassVar[type]
    _generated_from: ClassVar[type[Wrapper] | None] = None

    @classmethod
    def _adopt(cls, layer: nn.Layer, float_class: type) -> None:
        set_class(layer, _class_for(cls, float_class))

    @classmethod
    def _members_for(cls, float_class: Any) -> dict[str, Any]:
        """What the class that is generated for ``float_class`` has of its own."""
        return {}

    @classmethod
    def _wrap(cls, layer: nn.Layer) -> Any:
        if not isinstance(layer, cls):
            cls._adopt(layer, type(layer))
        return layer

    def _float_forward(self, substitutes: dict[str, Any], args: Any, kwargs: Any) -> Any:
        """The user's own ``forward``, which reads ``substitutes`` in place of those attributes."""
        attributes = self.__dict__
        hidden = {name: attributes.get(name, _ABSENT) for name in substitutes}
        attributes.update(substitutes)
        try:
            return traceable(super(Wrapper, self).forward)(*args, **kwargs)  # noqa: UP008
        finally:
            for name, value in hidden.items():
                if value is _ABSENT:
                    del attributes[name]
                else:
                    attributes[name] = value

    def __reduce_ex__(self, protocol: Any) -> Any:
        cls = type(self)
        if cls._generated_from is None:
            return _blank, (cls, None), vars(self)
        return _blank, (cls._generated_from, cls._float_class), vars(self)


def _blank(wrapper: type[Wrapper], float_class: type | None) -> Wrapper:
    return object.__new__(wrapper if float_class is None else _class_for(wrapper, float_class))


def _shadowable(name: str, original: property) -> property:
    """A property hides the instance's dict, where the quantized weight is put."""

    def get(self: nn.Layer) -> Any:
        return vars(self)[name] if name in vars(self) else original.__get__(self)

    return property(get, original.fset, original.fdel)


def _class_for(wrapper: type[Wrapper], float_class: type) -> type[Wrapper]:
    if float_class is getattr(wrapper, "_float_class", None):
        return wrapper
    if (wrapper, float_class) in _GENERATED:
        return _GENERATED[wrapper, float_class]
    members: dict[str, Any] = {
        "_float_class": float_class,
        "_generated_from": wrapper,
        "__class__": property(lambda self: float_class),
        "__module__": wrapper.__module__,
        **wrapper._members_for(float_class),
    }
    for name in ("weight", "bias"):
        if isinstance(original := getattr(float_class, name, None), property):
            members[name] = _shadowable(name, original)
    generated = type(f"Quantized{float_class.__name__}", (wrapper, float_class), members)
    return _GENERATED.setdefault((wrapper, float_class), generated)
