"""A folder for each run, and the record of its settings."""

import os
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger

CHECKPOINTS = "checkpoints"
SEED = "train_seed"


def _numbered(name: str) -> Iterator[str]:
    return (name if number == 1 else f"{name}-{number}" for number in count(1))


def claim_folder(wanted: Path) -> Path:
    """A new folder of this name, numbered if the name is taken. Safe among runs that start together."""
    wanted.parent.mkdir(parents=True, exist_ok=True)
    names = _numbered(wanted.name)
    while True:
        try:
            (folder := wanted.with_name(next(names))).mkdir()
            return folder
        except FileExistsError:
            continue


class SaveSeed(Callback):
    """Keeps the training seed in checkpoints, so that a later test's report can name it."""

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if seed := os.environ.get("PL_GLOBAL_SEED"):
            checkpoint[SEED] = int(seed)


class SaveConfig(Callback):
    """Writes a command's whole config to its folder, beside any earlier one, and to W&B."""

    def __init__(self, config: str, folder: Path) -> None:
        self.config, self.folder, self.saved = config, folder, False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.saved or not trainer.is_global_zero:
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        paths = (self.folder / f"{name}.yaml" for name in _numbered("config"))
        next(path for path in paths if not path.exists()).write_text(self.config, "utf-8")
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger):
                logger.log_hyperparams({"cli": yaml.safe_load(self.config)})
        self.saved = True
