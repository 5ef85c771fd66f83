"""Argument checks whose errors name the option, the bad value and the valid ones."""

from __future__ import annotations

import difflib
import math
import numbers
from collections.abc import Collection, Iterable
from typing import Any

from paddle import nn

MAX_BITS = 16


def suggestion(word: str, known: Iterable[str]) -> str:
    near = difflib.get_close_matches(word, list(known), n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def check_integer(name: str, value: Any, valid: str, low: int, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be {valid}, got {value!r}, which is not an integer.")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be {valid}, got {value!r}.")
    return int(value)


def check_number(
    name: str, value: Any, valid: str, low: float = -math.inf, high: float = math.inf
) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be {valid}, got {value!r}.")
    if not (math.isfinite(value) and low <= float(value) <= high):
        raise ValueError(f"{name} must be {valid}, got {value!r}.")
    return float(value)


def check_bits(name: str, value: Any) -> int:
    return check_integer(name, value, f"an integer from 1 to {MAX_BITS}", 1, MAX_BITS)


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, numbers.Integral) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(
            f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}."
            + suggestion(str(value), choices)
        )
    return value


def check_keywords(owner: str, given: Iterable[str], valid: Collection[str]) -> None:
    for name in given:
        if name not in valid:
            raise TypeError(
                f"{owner} has no option {name!r}.{suggestion(name, valid)} "
                f"The options are {', '.join(valid)}."
            )


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Layer):
        raise TypeError(f"model must be an instance of paddle.nn.Layer, got {model!r}.")


def check_not_translated(name: str, layer: nn.Layer) -> None:
    if type(layer).__name__ in ("PirTranslatedLayer", "TranslatedLayer"):
        raise ValueError(
            f"paddle.jit.load made {shown(name)}, as one closed program without layers. Load the "
            "same files with paddle_qat.load_inference_model(path)."
        )


def shown(layer_name: str) -> str:
    """A dotted layer name as messages give it; the model's own name is empty."""
    return repr(layer_name) if layer_name else "the model"


def first_few(names: Iterable[str], separator: str = ", ", most: int = 5) -> str:
    """A list that stays short enough for a message."""
    names = list(names)
    last_separator = " " if separator == ", " else separator
    more = f"{last_separator}and {len(names) - most} more" if len(names) > most else ""
    return separator.join(names[:most]) + more


def gist(error: BaseException, most: int = 200) -> str:
    """Another library's message, on one short line."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= most else f"{text[:most]}..."


def add_context(error: BaseException, context: str) -> None:
    """Say where a user's own error arose, keeping its type and traceback."""
    if len(error.args) == 1 and isinstance(error.args[0], str) and not isinstance(error, KeyError):
        error.args = (f"{error.args[0].rstrip()}\n{context}",)
    else:
        error.__notes__ = [*getattr(error, "__notes__", ()), context]
