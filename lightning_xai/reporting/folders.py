"""Numbered names, so that no run overwrites another."""

import os
import tempfile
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


def check_writable(folder: Path) -> None:
    """Write a byte in the folder, or where it would be made. Nothing is left behind."""
    try:
        nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"0")
    except OSError as error:
        advice = "Give the audits a folder that can be written, with `report_dir=...`."
        raise OSError(
            error.errno, f"No report can be saved in {folder}: {error.strerror}. {advice}"
        ) from error
