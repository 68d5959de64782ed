"""What loggers get besides scalars: W&B everything, TensorBoard the pictures, others nothing."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from lightning_xai.reporting.report import Report


def log_pass(loggers: Iterable[Any], report: Report, *, stage: str, step: int, count: int) -> None:
    """After each pass: note the W&B run in the report, record the settings, and send media if due.

    Args:
        loggers: The Trainer's loggers.
        report: The pass's report, not yet saved.
        stage: `"val"` or `"test"`.
        step: The step at which the pass's scalars are logged.
        count: 1 for the first pass of this stage in the run.
    """
    for logger in loggers:
        if _is_wandb(logger):
            from lightning_xai.reporting import wandb_run

            wandb_run.link(logger, report)
        if _due(count):
            _log_media(logger, report, stage, step)


def log_end(
    loggers: Iterable[Any], report: Report, *, stage: str, step: int, count: int, folder: Path
) -> None:
    """When the run ends: send the last pass's media, its tables, and the report saved in `folder`."""
    for logger in loggers:
        if not _due(count):
            _log_media(logger, report, stage, step)
        if _is_wandb(logger):
            from lightning_xai.reporting import wandb_run

            wandb_run.log_results(logger, report, stage, step, folder)


def _due(count: int) -> bool:
    """Passes 1, 2, 4, 8, ...: often while the model changes fast, and only 8 times in 200 epochs."""
    return count.bit_count() == 1


def _log_media(logger: Any, report: Report, stage: str, step: int) -> None:
    if _is_wandb(logger):
        from lightning_xai.reporting import wandb_run

        wandb_run.log_media(logger, report, stage, step)
    elif _is(logger, "TensorBoardLogger"):
        from lightning_xai.reporting.media import media_of

        for item in media_of(report, stage):
            if (picture := item.picture()) is not None:
                logger.experiment.add_image(item.key, np.asarray(picture), step, dataformats="HWC")
        logger.experiment.flush()


def _is_wandb(logger: Any) -> bool:
    return _is(logger, "WandbLogger") and not logger.experiment.disabled


def _is(logger: Any, name: str) -> bool:
    # By name, since `lightning.pytorch` and `pytorch_lightning` each have their own classes.
    return any(base.__name__ == name for base in type(logger).__mro__)
