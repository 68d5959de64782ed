"""Everything that can be guessed about a model and its data, each under a name that overrides the guess."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, get_args

import torch

from lightning_xai.core import checks
from lightning_xai.core.modality import Channels, Modality
from lightning_xai.core.pixels import Normalisation
from lightning_xai.core.task import Task
from lightning_xai.detect.parts import Parts
from lightning_xai.modalities import MODALITIES
from lightning_xai.tasks import TASKS

Output = Literal["logits", "probabilities", "regression"]


@dataclass(frozen=True)
class Adapter:
    """Says how to read a model and its data. What is left out is detected, so ordinary models need none.

    Args:
        forward: `lambda model, inputs: output`, or the name of the model's method or submodule to call.
        unpack: `lambda batch: (inputs, labels)`. Inputs are a tensor or a dict of them; labels may be None.
            Or their keys in the batch: `(0, 2)`, `({"x": "scan", "age": "age"}, "grade")`.
        output: What the output is: `logits`, `probabilities` or `regression`.
        mean: The mean that images were normalised by, one number or one for each channel.
        std: Likewise their standard deviation.
        task: `classification`, `regression`, or a subclass of `Task`.
        modality: `image`, `table`, `text`, or a subclass of `Modality`.
        head: The key, index or attribute of the audited tensor, where the model gives several. A tuple of
            them leads into a nested output.
        channels: Where images have their channel axis: `first`, `last` or `none`.
        class_names: In the order of the outputs.
        feature_names: In the order of a table's columns.
        tokenizer: The Hugging Face tokenizer that made a text's ids.
        faster_view: Whether audits may fold BatchNorm and convert weights once, where that is faster.
        follow_step: Whether, in a Trainer, audits must score what the validation or test step scores.
    """

    forward: str | Callable[..., Any] | None = None
    unpack: Callable[..., Any] | Sequence[Any] | None = None
    output: Output | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    task: type[Task] | str | None = None
    modality: type[Modality] | str | None = None
    head: int | str | tuple[int | str, ...] | None = None
    channels: Channels | None = None
    class_names: Sequence[str] | None = None
    feature_names: Sequence[str] | None = None
    tokenizer: Any = None
    faster_view: bool = True
    follow_step: bool = True

    def __post_init__(self) -> None:
        store = partial(object.__setattr__, self)
        if not (self.forward is None or isinstance(self.forward, str) or callable(self.forward)):
            raise TypeError(f"The adapter's `forward` must be a function or a name, not {self.forward!r}.")
        if self.unpack is not None and not callable(self.unpack):
            store("unpack", Parts.stated(self.unpack))
        for name, choices in (("output", Output), ("channels", Channels)):
            if (value := getattr(self, name)) is not None:
                checks.one_of(name, value, get_args(choices))
        for name, base, built_in in (("task", Task, TASKS), ("modality", Modality, MODALITIES)):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, type) and issubclass(value, base)):
                checks.one_of(name, value, built_in)
        regresses = [one == "regression" for one in (self.task, self.output) if isinstance(one, str)]
        if any(regresses) and not all(regresses):
            raise ValueError(f"The adapter's `task={self.task!r}` contradicts its `output={self.output!r}`.")
        for name in ("class_names", "feature_names"):
            if isinstance(names := getattr(self, name), str):
                raise TypeError(f"`{name}` must be a list of names, not the one string {names!r}.")
            store(name, None if names is None else tuple(map(str, names)))
        if (self.mean is None) != (self.std is None):
            raise ValueError("Give the adapter both `mean` and `std`, or neither.")
        if self.mean is not None:
            store("mean", numbers(self.mean))
            store("std", numbers(self.std))
            if min(numbers(self.std)) <= 0:
                raise ValueError(f"The adapter's `std` must be positive, not {self.std}.")

    @property
    def normalisation(self) -> Normalisation | None:
        return None if self.mean is None else Normalisation(numbers(self.mean), numbers(self.std))


def numbers(values: Any) -> tuple[float, ...]:
    return tuple(torch.as_tensor(values, dtype=torch.float64).flatten().tolist())
