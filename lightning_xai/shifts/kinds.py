"""The kinds of shift. The kind says what may be compared, so no meaningless number is ever logged."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from lightning_xai.features.inputs import Inputs, padding_id
from lightning_xai.seeding import generator, random_state, seed_globals
from lightning_xai.shifts import corruptions

if TYPE_CHECKING:
    from lightning_xai.engine.probe import Probe


class Shift:
    """Base of all shifts.

    Attributes:
        paired: Whether each sample is the twin of a clean one.
        labelled: Whether the labels, if any, are the model's classes.
        novel: Whether the classes are ones that the model does not have.
        rung: The corruption and the severity, where this is a condition of a ladder.
    """

    paired = False
    labelled = True
    novel = False
    rung: tuple[str, int] | None = None


class Computed(Shift):
    """A shift made from the clean inputs."""

    paired = True

    def twin(self, clean: "Probe") -> Inputs:
        raise NotImplementedError


class PixelShift(Computed):
    """A shift of images in [0, 1]. The model's normalisation is undone before it and applied after."""

    def apply(self, pixels: Tensor, index: list[int], seed: int) -> Tensor:
        """Shift a (B, C, H, W) batch. Key any randomness by `seed` and each sample's `index`."""
        raise NotImplementedError

    def twin(self, clean: "Probe") -> Inputs:
        shifted = self.apply(clean.pixels(), clean.index.tolist(), clean.seed)
        return clean.inputs.with_values(clean.run.normalisation.apply(shifted).to(clean.inputs.values.dtype))


@dataclass(frozen=True)
class Corruption(PixelShift):
    """One of the 15 common corruptions, at a severity from 1 to 5."""

    name: str
    severity: int = 3

    def __post_init__(self) -> None:
        corruptions.check(self.name, self.severity)
        object.__setattr__(self, "rung", (self.name, self.severity))

    def apply(self, pixels: Tensor, index: list[int], seed: int) -> Tensor:
        return corruptions.corrupt(pixels, self.name, self.severity, seed, index)


@dataclass(frozen=True)
class NoiseFloor(PixelShift):
    """Noise of one grey level: the drift that is there before anything a person could see."""

    def apply(self, pixels: Tensor, index: list[int], seed: int) -> Tensor:
        noise = [
            torch.from_numpy(generator(seed, "floor", i).standard_normal(pixels.shape[1:])) for i in index
        ]
        return (pixels + torch.stack(noise).to(pixels.dtype).to(pixels.device) / 255).clamp(0, 1)


@dataclass(frozen=True)
class Transform(Computed):
    """`fn` maps a batch of the model's inputs, already normalised, to their twins."""

    fn: Callable[..., Any]

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"`Transform` takes a function of the input batch, not {type(self.fn).__name__}.")

    def twin(self, clean: "Probe") -> Inputs:
        device = clean.inputs.values.device
        before = random_state(device)
        twins = self._call(clean.inputs)
        if random_state(device) == before:
            return twins
        # It drew random numbers. One sample at a time, each draws the same whatever batch it is in.
        parts = []
        for row, index in enumerate(clean.index.tolist()):
            seed_globals(clean.seed, "transform", index, device=device)
            parts.append(self._call(clean.inputs[row : row + 1]))
        return Inputs.join(parts, padding_id(clean.subject.model))

    def _call(self, inputs: Inputs) -> Inputs:
        # Indexing copies, so that an in-place function cannot change the clean inputs.
        with torch.no_grad():
            shifted = self._apply(inputs[torch.arange(len(inputs))])
        twins = Inputs.of(shifted)
        if twins.key is None:
            twins = replace(twins, key=inputs.key, extras=inputs.extras)
        if len(twins) != len(inputs):
            raise ValueError(
                f"A `Transform` must return one twin for each input, but gave {len(twins)} for {len(inputs)}."
            )
        return twins.to(inputs.values.device)

    def _apply(self, inputs: Inputs) -> Any:
        if inputs.key is None:
            return self.fn(inputs.native())
        # With dict batches, a function may be written for the dict or for its main tensor.
        forms = [inputs.restore(inputs.values), inputs.native()]
        first, second = reversed(forms) if inputs.is_text else forms
        try:
            return self.fn(first)
        except (TypeError, AttributeError, LookupError, ValueError):
            return self.fn(second)


class Loaded(Shift):
    """A shift read from a loader. As it stands, a bare loader: nothing is known of its labels."""

    labelled = False

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = check_loader(f"`{type(self).__name__}`", loader)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Loaded) and type(other) is type(self) and other.loader is self.loader

    def __hash__(self) -> int:
        return id(self.loader)

    def __repr__(self) -> str:
        return "Undeclared" if type(self) is Loaded else type(self).__name__


class Paired(Loaded):
    """A loader with a twin of each clean sample, in the same order."""

    paired = True
    labelled = True

    def __init__(self, loader: Iterable[Any], rung: tuple[str, int] | None = None) -> None:
        super().__init__(loader)
        self.rung = rung


class Unpaired(Loaded):
    """Other samples of the model's classes, with or without labels."""

    labelled = True


class Novel(Loaded):
    """Samples of classes that the model does not have, so that every prediction is wrong."""

    novel = True


def check_loader(owner: str, loader: Any) -> Iterable[Any]:
    unbatched = isinstance(loader, Dataset) and not isinstance(loader, IterableDataset)
    if unbatched or isinstance(loader, str | Tensor | dict) or not isinstance(loader, Iterable):
        raise TypeError(
            f"{owner} takes a DataLoader or another iterable of batches, not {type(loader).__name__}."
            + (" Wrap the dataset: `DataLoader(dataset, batch_size=64)`." if unbatched else "")
        )
    return loader


def corruption_ladder() -> dict[str, Shift]:
    """The 15 corruptions at 5 severities."""
    return {f"{name}_{level}": Corruption(name, level) for name in corruptions.NAMES for level in range(1, 6)}


def default_corruptions() -> dict[str, Shift]:
    return {name: Corruption(name, 3) for name in ("gaussian_noise", "defocus_blur", "contrast")}
