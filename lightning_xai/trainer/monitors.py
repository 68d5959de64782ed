"""Checkpointing, early stopping and schedulers must never act on a stale or a missing score."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from lightning_xai.core.private import saves_between_validations
from lightning_xai.core.shapes import CLEAN, Section
from lightning_xai.engine.audit import BaseAudit
from lightning_xai.reporting.report import Report


def watched(trainer: Any, audit: BaseAudit) -> list[tuple[str, Any]]:
    """The audit's keys that something monitors, each with its monitor."""
    if trainer.state.fn != "fit":
        return []
    keys = [(getattr(w, "monitor", None), w) for w in [*trainer.callbacks, *trainer.lr_scheduler_configs]]
    return [(key, w) for key, w in keys if isinstance(key, str) and key.startswith(f"val_{audit.name}/")]


def forget(trainer: Any, audits: list[BaseAudit]) -> None:
    """Lightning keeps the last value of every key. After a failed pass those are stale."""
    prefixes = tuple(f"val_{audit.name}/" for audit in audits)
    for key in [key for key in trainer.callback_metrics if key.startswith(prefixes)]:
        del trainer.callback_metrics[key]


def check_aligned(trainer: Any, audit: BaseAudit) -> None:
    every = audit.every_n_epochs or 1
    for key, watcher in watched(trainer, audit):
        stale = f"{type(watcher).__name__} monitors {key!r} between audits, so it would act on stale scores."
        if saves_between_validations(watcher):
            raise ValueError(
                f"{stale} Drop its `every_n_train_steps` or `train_time_interval`: it then saves after each "
                "validation, which `val_check_interval` can set by steps."
            )
        period = getattr(watcher, "every_n_epochs", None) or getattr(watcher, "frequency", 1)
        between = (trainer.enable_validation and trainer.check_val_every_n_epoch) or 1
        if period % every and between % every:
            raise ValueError(
                f"{stale} Set `check_val_every_n_epoch={every}` on the Trainer, drop the audit's "
                f"`every_n_epochs`, or give a ModelCheckpoint `every_n_epochs={every}`."
            )


def check_spelling(trainer: Any, audit: BaseAudit, trial: Report) -> None:
    """A few samples need not give every stat, so only an unknown split or a near miss is refused."""
    section = next((section for section in trial.sections if section.name == audit.name), None)
    for key, _ in watched(trainer, audit):
        if section is None:
            return check_present(key, {}, None, trial.notes)
        path, paths = key.removeprefix(f"val_{audit.name}/"), [stat.path for stat in section.stats]
        splits = {CLEAN, *section.settings["shifts"], *(stat.split for stat in section.stats)}
        words = {word for known in [*paths, *splits] for word in known.split("/")}
        misspelt = any(
            word not in words and get_close_matches(word, words, 1, 0.8) for word in path.split("/")
        )
        if misspelt or not path.startswith(tuple(f"{split}/" for split in splits)):
            nearest = ", ".join(f"val_{audit.name}/{known}" for known in get_close_matches(path, paths, 5, 0))
            raise ValueError(f"{key!r} is monitored, but the audit has no such key. The nearest: {nearest}.")


def check_present(key: str, values: Mapping[str, float], section: Section | None, notes: list[str]) -> None:
    if key in values:
        return
    if section is None:
        raise ValueError(f"{key!r} is monitored, but its audit did not run. {' '.join(notes)}")
    prefix, _, path = key.partition(f"{section.name}/")
    lost = [
        f"{stat.value:.0f} of {stat.n} are {stat.stat}"
        for stat in section.stats
        if stat.stat in ("degenerate", "non_finite")
        and stat.value
        and path.startswith(stat.path.removesuffix(stat.stat))
    ]
    known = ", ".join([f"{prefix}{section.name}/{stat.path}" for stat in section.stats if stat.logged][:60])
    why = (
        f"no sample is valid ({'; '.join(lost)})"
        if lost
        else "the audit has no valid sample for it, or no such key"
    )
    raise ValueError(f"{key!r} is monitored, but {why}. The audit gave: {known}.")
