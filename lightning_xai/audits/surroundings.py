"""What audits take from a Trainer: its loaders, its ranks, its folders."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lightning_xai.engine.host import Host, transfer_hooks
from lightning_xai.engine.precision import NAMES
from lightning_xai.engine.ranks import Ranks
from lightning_xai.engine.splits import check_shifts
from lightning_xai.shifts.kinds import Shift

SHARDING = (
    "gives each rank a part of the model, and the ranks of an audit make unequal numbers of model calls"
)
REFUSED = {
    "FSDPStrategy": SHARDING,
    "DeepSpeedStrategy": SHARDING,
    "ModelParallelStrategy": SHARDING,
    "XLAStrategy": "would recompile the model for every batch shape of an audit",
    "SingleDeviceXLAStrategy": "would recompile the model for every batch shape of an audit",
}


def check_strategy(strategy: Any) -> None:
    lineage = [cls.__name__ for cls in type(strategy).__mro__]
    reason = next((REFUSED[name] for name in lineage if name in REFUSED), None)
    if reason or not {"SingleDeviceStrategy", "DDPStrategy"} & set(lineage):
        raise ValueError(
            f"Audits cannot run under {lineage[0]}, which {reason or 'is neither one device nor DDP'}. "
            "Use one device or DDP, or audit a saved checkpoint with `evaluate`."
        )


def loaders(trainer: Any) -> dict[str, Any]:
    """The validation or test loaders by name, the clean one first."""
    found = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
    source = trainer.fit_loop.epoch_loop.val_loop._data_source
    if found is None and trainer.state.fn == "fit" and source.is_defined():
        # The Trainer asks for them only when the first validation is due.
        found = source.dataloader()
    if found is None or isinstance(found, Mapping):
        return {str(name): loader for name, loader in (found or {}).items()}
    found = found.flattened if hasattr(found, "flattened") else found
    return {
        f"loader_{i}": loader
        for i, loader in enumerate(found if isinstance(found, list | tuple) else [found])
    }


def data_and_shifts(trainer: Any) -> tuple[Any, dict[str, Shift] | None]:
    named = list(loaders(trainer).items())
    shifts = getattr(trainer.datamodule, "shifts", None)
    if not isinstance(shifts, Mapping):
        shifts = dict(named[1:]) or None
    return named[0][1] if named else None, None if shifts is None else check_shifts(shifts)


def check_rereadable(*sources: Any) -> None:
    if any(isinstance(getattr(source, "loader", source), Iterator) for source in sources):
        raise TypeError(
            "An audit in a Trainer reads its data more than once, and was given an iterator that can be read only "
            "once. Give a DataLoader, or a list of batches."
        )


def host(trainer: Any, stage: str) -> Host:
    module, device = trainer.lightning_module, trainer.strategy.root_device
    seed = os.environ.get("PL_GLOBAL_SEED")
    return Host(
        device=device,
        transfer=transfer_hooks(module, trainer.datamodule, device, list(loaders(trainer).values())),
        datamodule=trainer.datamodule,
        precision=trainer.precision
        if trainer.precision in NAMES and trainer.precision != "32-true"
        else None,
        ranks=Ranks(trainer.global_rank, trainer.world_size),
        progress=getattr(
            trainer.progress_bar_callback, "is_enabled", trainer.progress_bar_callback is not None
        ),
        training=trainer.state.fn == "fit",
        most_samples=8 if trainer.fast_dev_run else None,
        train_loader=lambda: _train_loader(trainer),
        about={
            "stage": stage,
            "epoch": trainer.current_epoch,
            "step": trainer.global_step,
            "train_seed": None if seed is None else int(seed),
        },
    )


def _train_loader(trainer: Any) -> Any:
    if trainer.train_dataloader is not None:
        return trainer.train_dataloader
    owner = trainer.datamodule or trainer.lightning_module
    if type(owner).train_dataloader.__qualname__.startswith("DataHooks."):
        return None
    if trainer.datamodule is not None:
        # `validate` and `test` set up only their own stage.
        owner.setup("fit")
    return owner.train_dataloader()


def log_folder(trainer: Any) -> Path:
    """Where checkpoints go by default. `trainer.log_dir` is the same folder for every W&B run."""
    logger = trainer.logger
    if isinstance(getattr(logger, "log_dir", None), str):
        return Path(logger.log_dir)
    if getattr(logger, "save_dir", None) and logger.version is not None:
        return Path(logger.save_dir, str(logger.name), str(logger.version))
    return Path(trainer.default_root_dir)
