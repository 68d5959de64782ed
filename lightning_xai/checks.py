"""Checks on settings, made at construction so that no training time is lost to a typo."""

from numbers import Integral, Real

MAX_NAME_LENGTH = 64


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


def key_part(what: str, name: str) -> str:
    """Names are free text. They only have to fit in a logger's key."""
    if not isinstance(name, str) or not name.strip() or len(name) > MAX_NAME_LENGTH:
        raise ValueError(
            f"The name of {what} must be text of 1 to {MAX_NAME_LENGTH} characters, not {name!r}."
        )
    return name
