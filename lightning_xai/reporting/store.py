"""Reports on disk: `report.json`, which names a Parquet file of samples.

The Parquet file is named after its content and written first, so replacing `report.json` is the one step
that switches from the old report to the new.
"""

import hashlib
import io
import json
import os
import re
import uuid
from pathlib import Path
from typing import Any

import pandas as pd

from lightning_xai.core.shapes import Section

FORMAT_VERSION = 1
INDEX = "report.json"
SAMPLES = re.compile(r"samples-[0-9a-f]{16}\.parquet")
# A run that is resumed or tested again goes on in `val-2`, `test-2` and so on.
STAGE = re.compile(r"(test|val)(?:-(\d+))?")


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write(folder: Path, fields: dict[str, Any]) -> None:
    """Save the fields of a report."""
    samples = fields["samples"].to_parquet(index=False)
    name = _samples_name(samples)
    index = json.dumps({"format_version": FORMAT_VERSION, **fields, "samples": name}, default=_plain)
    write_atomically(folder / name, samples)
    write_atomically(folder / INDEX, index.encode())
    for path in sample_files(folder):
        if path.name != name:
            path.unlink(missing_ok=True)


def sample_files(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if SAMPLES.fullmatch(path.name)]


def locate(path: Path) -> list[Path]:
    """The `report.json` that a path means. Of a run's folder, the latest of each stage, test first."""
    if path.suffix == ".json" and path.is_file():
        return [path]
    if (path / INDEX).is_file():
        return [path / INDEX]
    files = (path / "xai" if (path / "xai").is_dir() else path).glob(f"*/{INDEX}")
    stages = [
        (name[1], int(name[2] or 1), file) for file in files if (name := STAGE.fullmatch(file.parent.name))
    ]
    if latest := {stage: file for stage, _, file in sorted(stages)}:
        return list(latest.values())
    raise FileNotFoundError(
        f"No report in {path}: there is no {INDEX} in it, or in its xai/test or xai/val. "
        "Give the folder of one run, or a folder written by Report.save()."
    )


def read(path: Path) -> dict[str, Any]:
    """The fields of the report whose `report.json` is at `path`."""
    from pydantic import TypeAdapter

    def damaged(cause: str) -> ValueError:
        return ValueError(
            f"The report {path} is damaged: {cause}. Copy its folder again, or repeat the audit."
        )

    try:
        index = json.loads(path.read_bytes())
    except ValueError as error:
        raise damaged(f"it is not valid JSON ({error})") from error
    version = index.get("format_version") if isinstance(index, dict) else None
    if not isinstance(version, int):
        raise damaged("it has no format version")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"The report {path} has format version {version}, newer than the version {FORMAT_VERSION} "
            "that this lightning_xai reads. Upgrade lightning-xai."
        )
    kinds: dict[str, Any] = {
        "sections": list[Section],
        "samples": str,
        "about": dict[str, Any],
        "notes": list[str],
        "history": list[dict[str, Any]],
    }
    fields = {}
    for name, kind in kinds.items():
        try:
            fields[name] = TypeAdapter(kind).validate_python(index.get(name))
        except ValueError as error:
            raise damaged(f"its entry {name!r} is missing or malformed") from error
    name = fields["samples"]
    if not (SAMPLES.fullmatch(name) and path.with_name(name).is_file()):
        raise damaged(f"its file {name} is missing")
    samples = path.with_name(name).read_bytes()
    if _samples_name(samples) != name:
        raise damaged(f"its file {name} was cut short or changed")
    return {**fields, "samples": pd.read_parquet(io.BytesIO(samples))}


def _samples_name(content: bytes) -> str:
    return f"samples-{hashlib.sha256(content).hexdigest()[:16]}.parquet"


def _plain(value: Any) -> Any:
    """What JSON lacks: our shapes, NumPy and torch numbers, and whatever a user's hyperparameters hold."""
    if type(value).__module__ == Section.__module__:
        return vars(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)
