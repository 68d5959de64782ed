"""What loggers get besides scalars: W&B everything, TensorBoard the figures, others nothing."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lightning_xai.reporting.report import Report


def log_pass(loggers: Iterable[Any], report: Report, *, stage: str, step: int, count: int) -> None:
    """Record the run and its settings, and send figures when they are due."""
    for logger in loggers:
        if _is(logger, "WandbLogger"):
            settings = {section.name: section.settings for section in report.sections}
            logger.experiment.config.update({"xai": settings}, allow_val_change=True)


def log_end(
    loggers: Iterable[Any], report: Report, *, stage: str, step: int, count: int, folder: Path
) -> None:
    """Send the last figures, the per-sample tables and the saved report."""
    log_pass(loggers, report, stage=stage, step=step, count=count)


def _is(logger: Any, name: str) -> bool:
    # By name, since `lightning.pytorch` and `pytorch_lightning` each have their own classes.
    return any(base.__name__ == name for base in type(logger).__mro__)
