"""Forward hooks that survive pickling."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from paddle import nn

HOOK_TABLES = ("_forward_pre_hooks", "_forward_post_hooks")


def add_hook(
    layer: nn.Layer, hook: Callable[..., Any], *, pre: bool, first: bool, always: bool = False
) -> None:
    """Register under a string: Paddle's ids restart in each process, and collide after pickling.

    A pre-hook gets the keyword arguments too.
    """
    hooks = layer._forward_pre_hooks if pre else layer._forward_post_hooks
    key = f"paddle_qat.{len(hooks)}"
    while key in hooks:
        key += "'"
    hooks[key] = hook
    hooks.move_to_end(key, last=not first)
    if pre:
        layer._forward_pre_hooks_with_kwargs_flag[key] = True
    elif always and hasattr(layer, "_forward_post_hooks_always_called"):  # Not in Paddle 3.0.
        layer._forward_post_hooks_always_called[key] = True


def pre_hooks(layer: nn.Layer) -> dict[Any, Callable[..., Any]]:
    return layer._forward_pre_hooks


def add_state_dict_hook(layer: nn.Layer, key: str, hook: Callable[..., Any]) -> None:
    layer._state_dict_hooks[key] = hook


@contextmanager
def with_copied_pre_hooks(layer: nn.Layer) -> Iterator[None]:
    """Lets a pre-hook add others, although Paddle is iterating over them."""
    hooks = layer._forward_pre_hooks
    vars(layer)["_forward_pre_hooks"] = OrderedDict(hooks)
    try:
        yield
    finally:
        vars(layer)["_forward_pre_hooks"] = hooks


def has_hooks(layer: nn.Layer) -> bool:
    return bool(layer._forward_pre_hooks or layer._forward_post_hooks)


@contextmanager
def temporary_hooks() -> Iterator[list[Any]]:
    handles: list[Any] = []
    try:
        yield handles
    finally:
        for handle in handles:
            handle.remove()
