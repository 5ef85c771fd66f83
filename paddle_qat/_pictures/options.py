"""Typed values from one section of a config. A config is data: nothing in it is evaluated."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Mapping
from typing import Any, TypeVar

from .._checks import suggestion

T = TypeVar("T")

LARGEST_SIDE = 8192
_NULLS = ("", "~", "null")
_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in _NULLS)


def _number(value: Any) -> float:
    """The suites also write quotients, such as ``1./255.``."""
    if isinstance(value, (list, tuple, dict)):
        raise ValueError
    numerator, bar, denominator = str(value).partition("/")
    number = float(numerator) / (float(denominator) if bar else 1)
    if not math.isfinite(number):
        raise ValueError
    return number


class Options:
    """A reader without a default raises if its key is missing. ``place`` begins each message."""

    def __init__(self, place: str, values: Any) -> None:
        if not (is_null(values) or isinstance(values, dict)):
            raise ValueError(f"{place} must hold 'key: value' lines, not {reprlib.repr(values)}.")
        self.place = place
        self._values: dict[str, Any] = values if isinstance(values, dict) else {}
        self._known: set[str] = set()

    def lists(self, key: str) -> bool:
        """Also where it has no value."""
        return key in self._values

    def has(self, key: str) -> bool:
        self._known.add(key)
        return not is_null(self._values.get(key))

    def get(self, key: str, default: Any = None) -> Any:
        return self._values[key] if self.has(key) else default

    def section(self, key: str) -> Options:
        return Options(f"{key} in {self.place}", self.get(key))

    def ignore(self, *keys: str) -> None:
        self._known.update(keys)

    def check_all_are_known(self) -> None:
        for key in sorted(self._values.keys() - self._known):
            raise ValueError(
                f"{self.place} has the unknown option {key!r}.{suggestion(key, self._known)} "
                "Remove it, or save the prepared inputs as .npy files and give those."
            )

    def refusal(self, key: str, wanted: str) -> ValueError:
        found = f"is {reprlib.repr(self._values[key])}" if self.has(key) else "is missing"
        return ValueError(f"{key} of {self.place} must be {wanted}, but {found}.")

    def numbers(self, key: str, default: Any = None) -> list[float]:
        value = self.get(key, default)
        try:
            items = value if isinstance(value, (list, tuple)) and value else [value]
            return [_number(item) for item in items]
        except (ValueError, ZeroDivisionError):
            raise self.refusal(key, "one or more numbers, such as 0.5 or 1./255.") from None

    def number(self, key: str, default: float | None = None) -> float:
        if len(numbers := self.numbers(key, default)) > 1:
            raise self.refusal(key, "one number")
        return numbers[0]

    def sizes(self, key: str, count: int, default: Any = None) -> list[int]:
        """One size stands for all."""
        numbers = self.numbers(key, default)
        if len(numbers) not in (1, count) or any(
            not 0 < n <= LARGEST_SIDE or n != int(n) for n in numbers
        ):
            amount = "a whole number" if count == 1 else f"{count} whole numbers"
            raise self.refusal(key, f"{amount} from 1 to {LARGEST_SIDE}")
        return [int(n) for n in numbers] * (count // len(numbers))

    def size(self, key: str, default: int | None = None) -> int:
        return self.sizes(key, 1, default)[0]

    def choice(self, key: str, choices: Mapping[str, T], default: str) -> T:
        word = self.get(key, default)
        if isinstance(word, (list, dict)) or str(word).strip().lower() not in choices:
            raise self.refusal(key, f"one of {', '.join(choices)}")
        return choices[str(word).strip().lower()]

    def flag(self, key: str, default: bool) -> bool:
        return self.choice(key, _FLAGS, str(default))

    def words(self, key: str) -> tuple[str, ...]:
        """Nothing, if the key holds something other than a list of words."""
        value = self.get(key)
        is_list = isinstance(value, list) and all(isinstance(item, str) for item in value)
        return tuple(value) if is_list else ()
