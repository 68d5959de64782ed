"""Places in a batch, and an `unpack` that is only a list of such places."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from numbers import Real
from typing import Any

from lightning_xai.core.inputs import BARE

# The keys and indices that lead to one part of a batch.
Place = tuple[Any, ...]


def children(thing: Any) -> Mapping[Any, Any] | None:
    """What a container holds, by key. A list of plain values is one part, and no container."""
    if isinstance(thing, Mapping):
        return thing
    if isinstance(thing, tuple | list):
        return None if not thing or isinstance(thing[0], str | Real) else dict(enumerate(thing))
    return (
        {one.name: getattr(thing, one.name, None) for one in fields(thing)} if is_dataclass(thing) else None
    )


def leaves(thing: Any, place: Place = ()) -> dict[Place, Any]:
    if (inner := children(thing)) is None:
        return {place: thing}
    return {at: leaf for key, part in inner.items() for at, leaf in leaves(part, (*place, key)).items()}


@dataclass(frozen=True)
class Parts:
    """Where a batch has each named input, and its labels.

    Attributes:
        form: All the places of the batch that these were found in, unless the user stated them.
    """

    inputs: tuple[tuple[str, Place], ...]
    labels: Place | None
    form: frozenset[Place] | None = field(default=None, compare=False)

    @classmethod
    def stated(cls, pair: Any) -> "Parts":
        def place(keys: Any) -> Place:
            return tuple(keys) if isinstance(keys, tuple | list) else (keys,)

        if isinstance(pair, tuple | list) and len(pair) == 2:
            named = pair[0] if isinstance(pair[0], Mapping) else {BARE: pair[0]}
            inputs = tuple((name, place(keys)) for name, keys in named.items())
            parts = cls(inputs, None if pair[1] is None else place(pair[1]))
            if inputs and all(isinstance(key, str | int) for at in parts.places for key in at):
                return parts
        raise TypeError(
            "The adapter's `unpack` must be a function of the batch, or the keys of its inputs and labels, "
            f'as in `(0, 2)` or `("scan", "grade")`, not {pair!r}.'
        )

    @property
    def places(self) -> list[Place]:
        return [at for _, at in self.inputs] + ([] if self.labels is None else [self.labels])

    def __call__(self, batch: Any) -> tuple[Any, Any]:
        def part(place: Place) -> Any:
            found = batch
            for key in place:
                inner = children(found) or {}
                key = len(inner) + key if isinstance(key, int) and key < 0 else key
                if key not in inner:
                    choices = ", ".join(map(_written, leaves(batch)))
                    raise ValueError(
                        f"The batch has no part {_written(place)}. Give `Adapter(unpack=(inputs, labels))` "
                        f"two of: {choices}, None."
                    )
                found = inner[key]
            return found

        inputs = {name: part(place) for name, place in self.inputs}
        return inputs.get(BARE, inputs), None if self.labels is None else part(self.labels)

    def __repr__(self) -> str:
        """As the user would state it."""
        named = ", ".join(f"{name!r}: {_written(place)}" for name, place in self.inputs)
        inputs = _written(self.inputs[0][1]) if self.inputs[0][0] == BARE else f"{{{named}}}"
        return f"({inputs}, {_written(self.labels)})"


def _written(place: Place | None) -> str:
    return repr(place[0] if place and len(place) == 1 else place)
