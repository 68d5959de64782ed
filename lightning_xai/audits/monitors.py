"""Checkpointing, early stopping and schedulers must never act on a stale or a missing score."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lightning_xai.reporting.shapes import Section

if TYPE_CHECKING:
    from lightning_xai.audits.base import Audit


def watched(trainer: Any, stage: str, audit: "Audit") -> list[tuple[str, Any]]:
    """The audit's keys that something monitors, each with its monitor."""
    watchers = [*trainer.callbacks, *trainer.lr_scheduler_configs] if trainer.state.fn == "fit" else []
    keys = [(getattr(watcher, "monitor", None), watcher) for watcher in watchers]
    return [(key, w) for key, w in keys if isinstance(key, str) and key.startswith(f"{stage}_{audit.name}/")]


def check_aligned(trainer: Any, audit: "Audit") -> None:
    every = audit.every_n_epochs or 1
    for key, watcher in watched(trainer, "val", audit):
        period = getattr(watcher, "every_n_epochs", None) or getattr(watcher, "frequency", 1)
        by_steps = getattr(watcher, "_every_n_train_steps", 0) or getattr(
            watcher, "_train_time_interval", None
        )
        if by_steps or (period % every and (trainer.check_val_every_n_epoch or 1) % every):
            fix = (
                "Save by epochs"
                if by_steps
                else f"Set `check_val_every_n_epoch={every}` on the Trainer, drop the audit's `every_n_epochs`"
            )
            raise ValueError(
                f"{type(watcher).__name__} monitors {key!r} more often than the audit runs, so it would act on stale "
                f"scores. {fix}, or give a ModelCheckpoint `every_n_epochs={every}`."
            )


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
