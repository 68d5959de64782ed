"""Numbered names, so that no run overwrites another."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path


def numbered(name: str) -> Iterator[str]:
    return (name if number == 1 else f"{name}-{number}" for number in count(1))


def claim_folder(wanted: Path) -> Path:
    """A new folder of this name, numbered if the name is taken. Safe among runs that start together."""
    wanted.parent.mkdir(parents=True, exist_ok=True)
    names = numbered(wanted.name)
    while True:
        try:
            (folder := wanted.with_name(next(names))).mkdir()
            return folder
        except FileExistsError:
            continue
