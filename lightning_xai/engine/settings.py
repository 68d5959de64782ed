"""The settings that every audit takes, and how an audit declares its own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from lightning_xai.core import checks
from lightning_xai.core.model.precision import full_name
from lightning_xai.core.shapes import CLEAN
from lightning_xai.core.shift import Computed, Shift
from lightning_xai.detect.adapter import Adapter
from lightning_xai.shifts.loaded import Loaded, check_loader

MAX_SAMPLES = 10_000_000
MAX_SHIFTS = 500


def setting(default: Any, check: Callable[..., Any], *bounds: Any) -> Any:
    """A dataclass field. `check(name, value, *bounds)` raises on a bad value, and gives the one to keep."""
    return field(default=default, metadata={"check": lambda name, value: check(name, value, *bounds)})


def check_shifts(argument: str, shifts: Mapping[str, Any]) -> dict[str, Shift]:
    """Named shifts, with a bare loader as one of unknown kind."""
    if not isinstance(shifts, Mapping):
        raise TypeError(
            f'`{argument}` must map names to shifts, such as `{{"noise": Corruption("gaussian_noise", 3)}}`.'
        )
    if len(shifts) > MAX_SHIFTS:
        raise ValueError(f"There are {len(shifts):,} shifts, and the limit is {MAX_SHIFTS}.")
    if CLEAN in shifts:
        raise ValueError(f"{CLEAN!r} is the name of the clean split. Give the shift another.")
    for name, shift in shifts.items():
        checks.key_part("a shift", name)
        if callable(shift) and not isinstance(shift, Shift):
            raise TypeError(f"The shift {name!r} is a function. Wrap it: `Transform(fn)`.")
        if isinstance(shift, Shift) and not isinstance(shift, Computed | Loaded):
            raise TypeError(f"The shift {name!r} must derive from `PixelShift`, or be one of the five kinds.")
        if not isinstance(shift, Shift):
            check_loader(f"The shift {name!r} is not one of the kinds of shift, so it", shift)
    return {name: shift if isinstance(shift, Shift) else Loaded(shift) for name, shift in shifts.items()}


def check_adapter(name: str, adapter: Any) -> Adapter:
    if not isinstance(adapter, Adapter):
        raise TypeError(f"`{name}` must be an `Adapter`, not {type(adapter).__name__}.")
    return adapter


@dataclass(eq=False, repr=False, kw_only=True)
class Settings:
    """The settings of every audit.

    Args:
        shifts: Named shifts. By default the datamodule's `shifts`, else the Trainer's further loaders, else
            for images a few corruptions.
        data: The clean loader. By default the Trainer's first validation or test loader.
        adapter: How to call the model and read batches and outputs, where that is not detected.
        max_samples: The most samples of each split.
        every_n_epochs: How often to run during `fit`. By default at every validation.
        seed: Chooses the samples and all other randomness. By default 0.
        chunk_size: The most inputs in one model call. By default set by their size.
        precision: One of Lightning's names. By default the Trainer's, or the model's own.
        name: Replaces the key prefix.
        report_dir: Where a Trainer's reports go, under `xai/`. By default the logger's folder.
    """

    shifts: Mapping[str, Shift] | None = setting(None, check_shifts)
    data: Any = setting(None, lambda name, loader: check_loader(f"`{name}`", loader))
    adapter: Adapter | None = setting(None, check_adapter)
    max_samples: int | None = setting(None, checks.whole, 1, MAX_SAMPLES)
    every_n_epochs: int | None = setting(None, checks.whole, 1, 1_000_000)
    seed: int | None = setting(None, checks.whole, 0, 2**63 - 1)
    chunk_size: int | None = setting(None, checks.whole, 1, 1_000_000)
    precision: str | int | None = setting(None, lambda _, name: full_name(name))
    name: str | None = setting(None, lambda _, name: name and checks.key_part("an audit", name))
    report_dir: str | Path | None = setting(None, lambda _, path: Path(path))

    def __post_init__(self) -> None:
        for own in fields(self):
            # A subclass may give a setting its own default, as a class attribute.
            if (value := getattr(self, own.name)) is None and own.default is None:
                setattr(self, own.name, value := getattr(type(self), own.name))
            if "check" in own.metadata and not (value is None and own.default is None):
                setattr(self, own.name, own.metadata["check"](own.name, value))

    def adopt(self, **settings: Any) -> None:
        """Take the common settings that this audit has not set itself."""
        if unknown := [name for name in settings if name not in COMMON]:
            raise TypeError(f"{unknown[0]!r} is not a common setting. Choose from: {', '.join(COMMON)}.")
        for name, value in vars(Settings(**settings)).items():
            if getattr(self, name) is None:
                setattr(self, name, value)


COMMON = [common.name for common in fields(Settings)]
