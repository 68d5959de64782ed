"""The base of every kind of input."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import torch
from torch import Tensor

from lightning_xai.core.inputs import Inputs, widen
from lightning_xai.core.pixels import Normalisation
from lightning_xai.core.shapes import View

if TYPE_CHECKING:
    from lightning_xai.core.probe import Probe
    from lightning_xai.core.shift import Shift
    from lightning_xai.core.subject import Subject

Channels = Literal["first", "last", "none"]


def arranged(native: Tensor, channels: Channels) -> Tensor:
    if channels == "none":
        return native.unsqueeze(1)
    return native.movedim(-1, 1) if channels == "last" else native


@dataclass(eq=False, repr=False)
class Modality:
    """How inputs divide into n features that can be masked. A new modality writes the first six methods.

    Attributes:
        given: The first clean samples, as the loader gave them.
        clean: Gives as many clean samples as are asked for. None in `explain` and `certify`.
        channels: Where the model has its channel axis. On a probe it always follows the batch axis.
        patch_size: The side of a feature, where inputs lie on a grid and the user has chosen one.
    """

    given: Inputs
    clean: Callable[[int], Inputs] | None = None
    channels: Channels = "first"
    feature_names: Sequence[str] = ()
    normalisation: Normalisation | None = None
    tokenizer: Any = None
    patch_size: int | None = None

    name: ClassVar[str]
    # What one entry of `magnitude` is called in sentences.
    unit: ClassVar[str] = "features"
    # Whether an entry means the same in every sample, so that maps of unrelated samples can be compared.
    shares_positions: ClassVar[bool] = True
    # What to do where gradients do not serve.
    without_gradients: ClassVar[str] = "Use `lime` or `kernel_shap`, which need no gradients."

    def valid(self, inputs: Inputs) -> Tensor:
        """(B, n): the features that may be selected or masked."""
        raise NotImplementedError

    def pool(self, attribution: Tensor) -> Tensor:
        """(B, n): the signed attribution of each feature."""
        raise NotImplementedError

    def spread(self, scores: Tensor, inputs: Inputs) -> Tensor:
        """An attribution that gives each feature its score."""
        raise NotImplementedError

    def mask(self, inputs: Inputs, keep: Tensor) -> Inputs:
        """The inputs with only the features in `keep` (B, n) left."""
        raise NotImplementedError

    def magnitude(self, attribution: Tensor) -> Tensor:
        """The map by which explanations are compared: (B, *grid), or (B, n) where there is no grid."""
        raise NotImplementedError

    def draw(self, probe: "Probe", row: int, maps: Mapping[str, Tensor], label: str) -> list[View]:
        """One sample for the report. `maps` holds each explainer's magnitudes of the whole probe, by name."""
        raise NotImplementedError

    @cached_property
    def sample(self) -> Inputs:
        return self.prepare(self.given)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one input, or empty where it varies."""
        return tuple(self.sample.values.shape[1:])

    @property
    def grid(self) -> tuple[int, ...]:
        """The axes of space or time, such as an image's height and width."""
        return ()

    def arrange(self, native: Tensor) -> Tensor:
        """From the model's axes to ours."""
        return arranged(native, self.channels)

    def restore(self, values: Tensor) -> Tensor:
        """From our axes to the model's."""
        if self.channels == "none":
            return values.squeeze(1)
        return values.movedim(1, -1).contiguous() if self.channels == "last" else values

    def prepare(self, given: Inputs) -> Inputs:
        """A loader's inputs as a probe holds them."""
        return given.with_values(self.arrange(widen(given.values.detach())))

    def native(self, inputs: Inputs) -> Tensor | dict[str, Tensor]:
        """A probe's inputs as the model takes them."""
        return inputs.with_values(self.restore(inputs.values)).native()

    def chunk_size(self, device: torch.device) -> int:
        """Enough inputs to keep the device busy, and few enough for their gradients to fit in it."""
        return min(max(2**16 // self.sample.values[0].numel(), 32), 4096)

    def default_shifts(self, note: Callable[[str], None]) -> Mapping[str, "Shift | str"]:
        """For audits that are given none. A string names a corruption, at severity 3."""
        note("No shifts were given, so only the clean data is audited. Add `shifts={...}`.")
        return {}

    def pixels(self, inputs: Inputs) -> Tensor:
        """Images in [0, 1]."""
        raise ValueError("A shift of pixels needs images. For other inputs use `Transform(fn)`.")

    def settle(self, subject: "Subject") -> None:
        """Find out what only the model can tell, once it can be called."""

    def check_leaf(self, subject: "Subject") -> None:
        """Raise `NotApplicable` where the leaf does not stand for all that the model reads of the input."""

    def leaf(self, subject: "Subject", inputs: Inputs) -> Tensor:
        """The tensor that gradients are taken at."""
        return inputs.values

    def with_leaf(self, inputs: Inputs, leaf: Tensor) -> Inputs:
        return inputs.with_values(leaf)

    def baseline(self, values: Tensor) -> Tensor:
        """What stands for an absent feature."""
        return torch.zeros_like(values)

    def leaf_baseline(self, subject: "Subject", leaf: Tensor, given: Tensor | None) -> Tensor:
        """A user's baseline, or else the default one, as the leaf's counterpart in the model's axes."""
        return self.restore(self.baseline(leaf)) if given is None else given.to(leaf)

    def only_features(self, inputs: Inputs, changed: Tensor, original: Tensor) -> Tensor:
        """`changed`, with all that is no feature, such as padding, put back to the `original`."""
        return changed

    def present(self, inputs: Inputs) -> Tensor | None:
        """For a padded sequence, which of its (B, n) positions are not padding. Otherwise None."""
        return None

    def counted(self, inputs: Inputs, maps: Tensor) -> Tensor:
        """Which entries of flattened magnitudes count."""
        return torch.ones_like(maps, dtype=torch.bool).flatten(1)

    def align(self, inputs: Inputs, maps: Tensor, other: Inputs, other_maps: Tensor) -> tuple[Tensor, Tensor]:
        """`other_maps` laid over the features of `maps`, and which entries count. Both are flat."""
        return other_maps.flatten(1), self.counted(inputs, maps)

    def per_input(self, maps: Tensor) -> Tensor:
        """An attribution as `explain` gives it."""
        return maps

    def is_map(self, maps: Tensor, inputs: Inputs) -> bool:
        """Whether an explainer's result has a shape that `pool` and `magnitude` take."""
        shape = inputs.values.shape
        return maps.shape == shape or (bool(self.grid) and maps.shape == (shape[0], 1, *shape[2:]))

    def with_patch_size(self, size: int | None) -> "Modality":
        other = copy.copy(self)
        other.patch_size = size or self.patch_size
        return other

    def divided_like(self, selected: Tensor) -> "Modality":
        """The division into features that a user's selection of the sample's features is about."""
        shape = self.valid(self.sample).shape
        if selected.ndim < 2 or selected.flatten(1).shape != shape:
            raise ValueError(f"`selected` must have shape {tuple(shape)}, not {tuple(selected.shape)}.")
        return self

    def check_masking(self, subject: "Subject") -> None:
        """Raise `NotApplicable` where the model would not notice that a feature is masked."""

    def masking_notes(self, subject: "Subject") -> list[str]:
        return []

    def design(self, inputs: Inputs) -> Tensor:
        """(B, d): the regressors of a linear surrogate."""
        return inputs.values.reshape(len(inputs), -1)

    def unpooled(self, inputs: Inputs, design: Tensor) -> Tensor:
        """(B, d): all the numbers of which the design may be a pooled copy."""
        return design

    def coarser(self, design: Tensor, level: int) -> Tensor | None:
        """The design pooled `level` times, or None where it cannot be pooled that often."""
        return None if level else design

    def statistics(self, inputs: Inputs) -> dict[str, Tensor]:
        """What the detector is given, each (B, d): `input`, and if there is a second view, `tone`."""
        return {"input": inputs.values.reshape(len(inputs), -1)}
