"""Rules: other settings for part of a model."""

from __future__ import annotations

import fnmatch
import inspect
from collections.abc import Callable
from typing import Any

from paddle import nn
from paddle.quantization.factory import QuanterFactory

from .._checks import check_flag, check_keywords
from .settings import SETTING_NAMES, Settings


class Rule:
    """Settings for the layers that ``match`` selects. Later rules override earlier ones.

    Args:
        match: A glob on the dotted layer name, or a Layer class (or tuple of them); both also
            select everything inside a layer that they match. Or a predicate
            ``(name, layer) -> bool``, which is asked about each layer on its own. A predicate
            of one argument gets the layer, or the name if that argument is called ``name``.
        skip: ``True`` leaves the layers float; ``False`` undoes an earlier rule's ``True``.
        **settings: Any of ``weight_bits``, ``activation_bits``, ``weight_preprocess_layer``,
            ``act_preprocess_layer``, ``weight_quantize_layer`` and ``act_quantize_layer``.

    Examples:
        >>> [Rule("conv1", weight_bits=8), Rule("head.*", skip=True)]
        [Rule('conv1', weight_bits=8), Rule('head.*', skip=True)]
    """

    def __init__(
        self,
        match: str | type | tuple[type, ...] | Callable[..., bool],
        *,
        skip: bool | None = None,
        **settings: Any,
    ) -> None:
        check_keywords("Rule", settings, ("skip", *SETTING_NAMES))
        checked = Settings(**settings)
        self._match = match
        self._skip = None if skip is None else check_flag("skip", skip)
        self._settings = {name: getattr(checked, name) for name in settings}
        self._arguments = _predicate_arguments(match)

    def _selects(self, name: str, layer: nn.Layer) -> bool:
        match: Any = self._match
        if self._arguments:
            values = {"name": name, "layer": layer}
            return bool(match(*(values[argument] for argument in self._arguments)))
        if isinstance(match, str):
            return name == match or fnmatch.fnmatchcase(name, match)
        return isinstance(layer, match)

    def __repr__(self) -> str:
        options = {} if self._skip is None else {"skip": self._skip}
        parts = [f"{name}={_source(value)}" for name, value in (options | self._settings).items()]
        return f"Rule({', '.join([_source(self._match), *parts])})"


def _source(value: Any) -> str:
    if isinstance(value, QuanterFactory):  # Its own repr fails on positional arguments.
        return f"{type(value).__name__}(...)"
    return value.__name__ if inspect.isclass(value) or inspect.isfunction(value) else repr(value)


def _predicate_arguments(match: Any) -> tuple[str, ...]:
    """What a predicate is called with; nothing for a glob or a class."""
    classes = match if isinstance(match, tuple) else (match,)
    if isinstance(match, str) or all(
        isinstance(cls, type) and issubclass(cls, nn.Layer) for cls in classes
    ):
        return ()
    if callable(match) and not isinstance(match, (type, nn.Layer)):
        signature = inspect.signature(match)
        required = [p for p in signature.parameters.values() if p.default is p.empty]
        if len(required) == 2 or any(p.kind is p.VAR_POSITIONAL for p in required):
            return ("name", "layer")
        if len(required) == 1:
            return ("name",) if required[0].name == "name" else ("layer",)
    raise TypeError(
        "A Rule's match must be a glob such as 'head.*', a paddle.nn.Layer class, or a predicate "
        f"(name, layer) -> bool; got {match!r}."
    )


def check_rules(rules: Any) -> tuple[Rule, ...]:
    try:
        listed = (rules,) if isinstance(rules, Rule) else tuple(rules or ())
    except TypeError:
        listed = (rules,)
    if not all(isinstance(rule, Rule) for rule in listed):
        raise TypeError(f"rules must be a list of paddle_qat.Rule, got {rules!r}.")
    return listed
