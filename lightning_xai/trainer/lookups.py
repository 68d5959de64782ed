"""What audits take from a Trainer: its loaders, its ranks, its folders."""

import copy
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from lightning_xai.core.model.precision import NAMES
from lightning_xai.core.private import loaders_of
from lightning_xai.core.shift import Shift
from lightning_xai.engine import progress
from lightning_xai.engine.datasets import is_indexable
from lightning_xai.engine.ranks import Ranks
from lightning_xai.engine.runtime import Runtime, transfer_hooks
from lightning_xai.engine.settings import check_shifts
from lightning_xai.shifts.loaded import Loaded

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


def _loop(trainer: Any) -> Any:
    if trainer.state.fn == "fit":
        return trainer.fit_loop.epoch_loop.val_loop
    return trainer.test_loop if trainer.state.fn == "test" else trainer.validate_loop


def loaders(trainer: Any) -> dict[str, Any]:
    """The validation or test loaders by name, the clean one first."""
    found = loaders_of(_loop(trainer))
    found = found.iterables if hasattr(found, "flattened") else found
    if found is None or isinstance(found, Mapping):
        return {str(name): loader for name, loader in (found or {}).items()}
    listed = found if isinstance(found, list | tuple) else [found]
    return {f"loader_{number}": loader for number, loader in enumerate(listed)}


def free_to_read(trainer: Any) -> bool:
    """All readers of a stream may share one position in it, so validation must have finished reading."""
    return _loop(trainer).batch_progress.is_last_batch or all(map(is_indexable, loaders(trainer).values()))


def data_and_shifts(trainer: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Shift] | None]:
    shifts = getattr(trainer.datamodule, "shifts", None)
    if not isinstance(shifts, Mapping):
        shifts = dict(list(named.items())[1:]) or None
    return next(iter(named.values()), None), None if shifts is None else check_shifts("shifts", shifts)


def check_data(data: Any, shifts: Mapping[str, Shift] | None) -> None:
    if data is None:
        raise ValueError(
            "The audits have no data: the Trainer has no validation loader. Give it one, or give the audits "
            "`data=loader`."
        )
    sources = [data, *(shift.loader for shift in (shifts or {}).values() if isinstance(shift, Loaded))]
    if any(isinstance(source, Iterator) for source in sources):
        raise TypeError(
            "An audit in a Trainer reads its data more than once, and was given an iterator that can be "
            "read only once. Give a DataLoader, or a list of batches."
        )


@contextmanager
def as_validation(trainer: Any) -> Iterator[None]:
    """Batch hooks ask the Trainer whether to augment, and a `forward` that logs must not log our calls."""
    stage, attributes = trainer.state.stage, vars(trainer.lightning_module)
    own_log = attributes.get("log")
    if trainer.training:
        trainer.validating = True
    attributes["log"] = lambda *args, **kwargs: None
    try:
        yield
    finally:
        trainer.state.stage = stage
        del attributes["log"]
        attributes.update({"log": own_log} if own_log else {})


def _bar(trainer: Any) -> progress.Bar:
    own = trainer.progress_bar_callback
    if not trainer.is_global_zero or not getattr(own, "is_enabled", own is not None):
        return progress.hidden
    display = getattr(own, "progress", None)
    return partial(progress.within_rich, display) if hasattr(display, "add_task") else progress.plain


def runtime(trainer: Any, stage: str, ranks: Ranks, named: dict[str, Any]) -> Runtime:
    module, device = trainer.lightning_module, trainer.strategy.root_device
    seed = os.environ.get("PL_GLOBAL_SEED")
    limit = trainer.limit_test_batches if stage == "test" else trainer.limit_val_batches
    # Lightning's default leaves a model in whatever precision it has.
    chosen = trainer.precision in NAMES and trainer.precision != "32-true"
    return Runtime(
        device=device,
        transfer=transfer_hooks(module, trainer.datamodule, device, list(named.values())),
        datamodule=trainer.datamodule,
        precision=trainer.precision if chosen else None,
        ranks=ranks,
        progress=_bar(trainer),
        training=trainer.state.fn == "fit",
        most_batches=limit if isinstance(limit, int) else None,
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
        # `validate` and `test` set up only their own stage. A copy, since `setup` may split the data anew.
        owner = copy.copy(owner)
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
