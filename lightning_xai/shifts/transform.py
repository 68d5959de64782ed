"""A function of the model's inputs as a shift."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_xai.core.digests import digest, without_weights
from lightning_xai.core.inputs import BARE, Inputs
from lightning_xai.core.probe import Probe
from lightning_xai.core.seeding import OwnGenerators, random_state
from lightning_xai.core.shift import Computed
from lightning_xai.core.subject import Subject

# The batch in which a function that is random, or that depends on a sample's place, sees each sample.
COPIES = 16
ROUNDING = 1e-4


@dataclass(frozen=True)
class Transform(Computed):
    """`fn` maps a batch of the model's inputs, already normalised, to their twins.

    A function that is random or mixes samples is called once for each sample, on a batch that holds it, so
    that a twin depends on neither `chunk_size` nor the ranks.
    """

    fn: Callable[..., Any]

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"`Transform` takes a function of the input batch, not {type(self.fn).__name__}.")

    def describe(self) -> str:
        name = getattr(self.fn, "__name__", type(self.fn).__name__)
        return f"Transform({name}) #{digest(self.fn, without_weights)}"

    def twin(self, clean: Probe) -> Inputs:
        subject, key = clean.subject, ("transform", id(self))
        if key not in subject.memo:
            subject.memo[key] = _Trial(self.fn, subject)
        trial: _Trial = subject.memo[key]
        with trial.generators.kept():
            if trial.by_row:
                before = random_state(subject.device)
                twins = trial.call(clean.inputs)
                # It may draw only for some inputs, which the trial did not have.
                if random_state(subject.device) == before:
                    return twins
            parts = [trial.twin(clean, row) for row in range(len(clean))]
        if len({part.shapes for part in parts}) > 1 and "attention_mask" not in parts[0].tensors:
            raise ValueError(
                "The `Transform` gives samples of several shapes, and padding them could change the model's "
                "output. Resize them to one shape in the function, or give the twins as `Paired(loader)`."
            )
        return Inputs.join(parts, subject.model)


class _Trial:
    """Calls the function, having tried on the first clean samples what its twins depend on.

    Attributes:
        mixes: Whether a sample's twin depends on the other samples of its batch.
        by_row: Whether it depends on nothing but that sample, so that any batch gives the same.
    """

    def __init__(self, fn: Callable[..., Any], subject: Subject) -> None:
        self.fn, self.modality, self.generators = fn, subject.modality, OwnGenerators(fn)
        sample = self.modality.sample[:COPIES]
        rows = torch.arange(len(sample))

        def twins(order: Tensor, seed: int = 0) -> Inputs:
            self.generators.seed("trial", seed, device=subject.device)
            return self.call(sample[order])

        with self.generators.kept():
            whole, even = twins(rows), rows % 2 == 0
            self.mixes = not whole[even].equals(twins(rows - rows % 2)[even], ROUNDING)
            # Fewer samples, in other places and with other draws.
            moved = rows.flip(0)[: max(2, len(rows) - 3)]
            self.by_row = not self.mixes and whole[moved].equals(twins(moved, seed=1), ROUNDING)
        if not sample.values.is_floating_point():
            try:
                subject.outputs(whole)
            except IndexError as error:
                fix = "Keep to those that it has."
                if len(sample.tensors) > 1:
                    fix = (
                        f"A function of one tensor is given {sample.key!r}. To change another input, take "
                        "and return the dict, as in `lambda inputs: {**inputs, name: 2 * inputs[name]}`."
                    )
                raise ValueError(
                    f"The `Transform` gives ids or category codes that the model does not have. {fix}"
                ) from error

    def twin(self, clean: Probe, row: int) -> Inputs:
        """The sample takes a random place among the first clean samples, or among copies of itself."""
        one, others = clean.inputs[row : row + 1], self.modality.sample
        if not self.mixes:
            others = one[torch.zeros(COPIES, dtype=torch.long)]
        elif others.shapes != one.shapes:
            others = clean.inputs
        place = int(clean.generator(row, "place").integers(len(others)))
        batch = Inputs.join([others[:place], one, others[place + 1 :]], clean.subject.model)
        self.generators.seed(clean.seed, "transform", int(clean.index[row]), device=clean.subject.device)
        # Indexed by a tensor, which copies: a view would keep the whole batch alive.
        return self.call(batch)[torch.tensor([place])]

    @torch.no_grad()
    def call(self, inputs: Inputs) -> Inputs:
        # A copy, so that an in-place function cannot change the clean inputs.
        given = inputs.copy()
        shifted = self._apply(given.with_values(self.modality.restore(given.values)))
        if isinstance(shifted, Mapping) and inputs.key in shifted:
            twins = inputs.with_tensors({k: v for k, v in shifted.items() if isinstance(v, Tensor)})
        else:
            twins = inputs.with_values(shifted)
        if not isinstance(twins.values, Tensor) or twins.values.shape[:1] != (len(inputs),):
            found = tuple(twins.values.shape) if isinstance(twins.values, Tensor) else type(shifted).__name__
            raise ValueError(
                f"A `Transform` must return one twin for each input, but gave {found} for {len(inputs)}."
            )
        return self.modality.prepare(twins.to(inputs.values.device))

    def _apply(self, inputs: Inputs) -> Any:
        if inputs.key == BARE:
            return self.fn(inputs.values)
        # A function may be written for the dict or for its main tensor. Ids mean little without their mask.
        forms = [inputs.values, inputs.native()]
        first, second = forms if inputs.values.is_floating_point() else reversed(forms)
        try:
            return self.fn(first)
        except (TypeError, AttributeError, LookupError, ValueError):
            return self.fn(second)
