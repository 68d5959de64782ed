"""Whether a model's answer for a sample depends on anything but that sample: on chance, or on its batch."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lightning_xai.core.checks import NotApplicable
from lightning_xai.core.inputs import Inputs
from lightning_xai.core.model.isolation import unless_it_fails
from lightning_xai.core.model.rows import alike
from lightning_xai.core.seeding import OwnGenerators, keeping_random_state, random_state

if TYPE_CHECKING:
    from lightning_xai.core.subject import Subject

# A model that draws is tried with this many other seeds, since a coin may fall the same way several times.
SEEDS = 12
RANDOM = (
    "The model is random in evaluation. Each sample gets one draw, which its twins and masked copies share, "
    "so the results leave out how far the model varies between draws."
)
UNREPEATABLE = (
    "The model gives two answers to one input, even with its generators seeded. If it keeps a state between "
    "calls, reset that in a function `fresh(model, inputs)` that then calls it, and add "
    "`adapter=Adapter(forward=fresh)`."
)
SHARED = (
    "The model's output for a sample depends on the rest of its batch, so no map or score would be that "
    "sample's own. The usual causes are BatchNorm with `track_running_stats=False`, a statistic or softmax "
    "over axis 0, and a sequence layer that lacks `batch_first=True`. Mend that"
)


def settle(subject: "Subject") -> None:
    """Find how the model must be called for each sample to get its own answer, or refuse it."""
    rows = _distinct_rows(subject)
    count, device, own = len(rows), subject.device, OwnGenerators(subject.model)
    # Dynamic quantisation rounds by the range of the whole batch.
    rounds = any(type(part).__module__.startswith("torch.ao.") for part in subject.model.modules())

    def answers(inputs: Inputs, seed: int = 0) -> tuple[Tensor, bool]:
        with keeping_random_state(device), own.kept():
            own.seed("habits", seed, device=device)
            before = random_state(device)
            return subject.answers(inputs), random_state(device) != before

    def same(found: Tensor, wanted: Tensor) -> bool:
        return alike(found, wanted, whole, 0.2 if rounds else 0.01)

    def bears(size: int) -> bool:
        """Whether the last sample gets its answer in a batch of this many copies."""
        subject.least = size
        found = unless_it_fails(lambda: answers(rows[-1:])[0])
        return found is not None and (random or same(found, whole[-1:]))

    whole, draws = answers(rows)
    random = (draws or bool(own.all)) and any(
        not same(answers(rows, 1 + seed)[0], whole) for seed in range(SEEDS)
    )
    copies = answers(rows[torch.zeros(count, dtype=torch.long)])[0]
    # Other rows get other draws.
    compared = 1 if random else count
    if not same(copies[:compared], whole[[0] * compared]):
        if not same(answers(rows)[0], whole):
            raise NotApplicable(UNREPEATABLE)
        raise _shared(unless_it_fails(lambda: answers(rows[:1])[0]) is not None and subject.least == 1)
    if subject.least == 1 and count > 1 and not bears(1) and not ((count > 2 or bears(3)) and bears(2)):
        # Either it takes this one size, or it does read its batch.
        if unless_it_fails(lambda: answers(rows[:1])[0]) is not None or not bears(count):
            subject.least = 1
            raise _shared(unless_it_fails(lambda: answers(rows[:1])[0]) is not None)
        subject.chunk_size = count
    if subject.least == 1 and unless_it_fails(lambda: answers(rows[torch.arange(count).flip(0)])[0]) is None:
        # It needs its rows in an order, as packed sequences do.
        subject.chunk_size, subject.sample = 1, subject.sample[:1]
    if random:
        # Draws follow the rows of a call, so each sample has a call to itself.
        subject.generators, subject.chunk_size = own, 1
        subject.notes.append(RANDOM)


def _distinct_rows(subject: "Subject") -> Inputs:
    """The subject's sample, with a second row wherever the model will be given more than one."""
    rows = subject.sample
    if len(rows) > 1 or max(subject.chunk_size, subject.least) == 1:
        return rows
    rows = subject.modality.sample[:2]
    if len(rows) == 1:
        rows = rows[torch.zeros(2, dtype=torch.long)]
        if rows.values.is_floating_point():
            rows.values[1] /= 2
    return rows


def _shared(works_alone: bool) -> NotApplicable:
    alone = ", or if the model is meant to see one sample at a time, set `chunk_size=1`"
    return NotApplicable(f"{SHARED}{alone * works_alone}.")
