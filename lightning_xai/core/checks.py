"""Checks on settings, made at construction so that no training time is lost to a typo."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

MAX_NAME_LENGTH = 64
# The fixes that error messages offer.
FORWARD_LINE = "`adapter=Adapter(forward=lambda model, inputs: model.net(inputs))`"
UNPACK_LINE = "`adapter=Adapter(unpack=lambda batch: (inputs, labels))`"


class NotApplicable(ValueError):
    """A measure or an explainer has no meaning for this model or this input."""


def whole(name: str, value: int, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= value <= high:
        raise ValueError(f"`{name}` must be a whole number from {low} to {high:,}, not {value!r}.")
    return int(value)


def between(name: str, value: float, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= value <= high:
        raise ValueError(f"`{name}` must be a number from {low} to {high}, not {value!r}.")
    return float(value)


def patch_size(name: str, side: int | None) -> int | None:
    return None if side is None else whole(name, side, 1, 4096)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(choices)}, not {value!r}.")
    return value


def key_part(what: str, name: str) -> str:
    """Names are free text. They only have to fit in a logger's key."""
    if not isinstance(name, str) or not name.strip() or len(name) > MAX_NAME_LENGTH:
        raise ValueError(
            f"The name of {what} must be text of 1 to {MAX_NAME_LENGTH} characters, not {name!r}."
        )
    return name
