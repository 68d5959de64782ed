"""The record of a run's settings and seed."""

import os
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger

from lightning_xai.core.seeding import seed_globals
from lightning_xai.reporting.folders import numbered

CHECKPOINTS = "checkpoints"
SEED = "train_seed"


class SaveSeed(Callback):
    """Keeps the training seed in checkpoints, so that a later test's report can name it."""

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if seed := os.environ.get("PL_GLOBAL_SEED"):
            checkpoint[SEED] = int(seed)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Seeded as at its start, a resumed run would repeat its first epoch's order and augmentations.
        if trainer.state.fn == "fit" and (seed := os.environ.get("PL_GLOBAL_SEED")):
            seed_globals(seed, checkpoint["global_step"], device=trainer.strategy.root_device)


class SaveConfig(Callback):
    """Writes a command's whole config to its folder, beside any earlier one, and to W&B."""

    def __init__(self, config: str, folder: Path) -> None:
        self.config, self.folder, self.saved = config, folder, False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.saved or not trainer.is_global_zero:
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        paths = (self.folder / f"{name}.yaml" for name in numbered("config"))
        next(path for path in paths if not path.exists()).write_text(self.config, "utf-8")
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger):
                logger.log_hyperparams({"cli": yaml.safe_load(self.config)})
        self.saved = True
