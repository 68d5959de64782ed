"""Ids have no gradient, so it is taken at the vectors that the model looks up for them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_xai.core.checks import NotApplicable
from lightning_xai.core.inputs import Inputs, widen
from lightning_xai.core.model.origins import MIXED, NONE, Origins
from lightning_xai.core.model.rows import alike
from lightning_xai.core.subject import Subject


@dataclass
class Lookup:
    """One call of a table on ids that came from the input. `origin` is their shadow."""

    table: nn.Embedding
    ids: Tensor
    origin: Tensor
    vectors: Tensor
    # Whether the ids are the input itself.
    direct: bool


@contextmanager
def _watching(
    tables: Iterable[nn.Module], source: Tensor, see: Callable[[Lookup], Tensor | None], blank: bool = False
) -> Iterator[None]:
    origins = Origins(source, blank)

    def hook(table: Any, args: Any, vectors: Any) -> Tensor | None:
        # A table of positions may be handed the ids only for their shape.
        found, origins.lookup = origins.lookup, None
        if found is None or not isinstance(vectors, Tensor) or vectors.shape[:-1] != found[0].shape:
            return None
        return see(Lookup(table, *found, vectors, found[0].is_set_to(source)))

    def choose(table: Any, args: Any) -> None:
        # Only the lookups that `see` is shown may be blanked.
        origins.lookup, origins.blank = None, blank

    def rest(*_: Any) -> None:
        origins.blank = False

    with ExitStack() as stack:
        rest()
        for table in tables:
            stack.enter_context(table.register_forward_pre_hook(choose))
            stack.enter_context(table.register_forward_hook(hook))
            stack.enter_context(table.register_forward_hook(rest))
        with origins:
            yield


class Embedded:
    """Where each entry of the input goes among the model's `nn.Embedding` tables.

    Each entry gets one vector. Tables with one weight share a stretch of it, so their gradients add up, and
    other tables that read the same entry lie side by side.

    Attributes:
        slots: The stretch of each table that reads the input.
        entries: Which entries of one flattened sample are looked up.
        by_column: Whether an id means something else in each column, as a category code does.
    """

    def __init__(self, subject: Subject) -> None:
        tables = [part for part in subject.model.modules() if isinstance(part, nn.Embedding)]
        sample = subject.sample[: subject.chunk_size]
        calls = _lookups(subject, sample, tables) if tables else []
        self._mixed = any(bool((call.origin == MIXED).any()) for call in calls)
        count, flat = sample.values[0].numel(), sample.values.flatten()
        read: dict[Tensor, Tensor] = {}
        offsets = set[float]()
        for call in calls:
            own = (call.origin > NONE) & (call.origin <= len(flat))
            seen = read.setdefault(call.table.weight, flat.new_zeros(count, dtype=torch.bool))
            seen[(call.origin[own] - 1) % count] = True
            added = flat.new_zeros(len(flat)).index_put_((call.origin[own] - 1,), call.ids[own].to(flat))
            added = (added - flat).view(-1, count)
            if int(own.sum()) == len(flat) and bool((added == added[0]).all()) and len(sample) > 1:
                offsets |= set(added[0].tolist())
        ends, starts = flat.new_zeros(count, dtype=torch.long), {}
        for weight, seen in read.items():
            starts[weight] = int((ends * seen).max())
            ends[seen] = starts[weight] + max(c.vectors.shape[-1] for c in calls if c.table.weight is weight)
        self.slots = {
            call.table: slice(start := starts[call.table.weight], start + call.vectors.shape[-1])
            for call in calls
        }
        self.entries, self.width = ends > 0, int(ends.max())
        self.by_column = len(set(starts.values())) < len(starts) or len(offsets) == count > 1
        # The usual case needs no call of the model to find the vectors.
        self._direct = False
        with suppress(TypeError, IndexError), torch.no_grad():
            self._direct = all(
                call.direct and torch.equal(widen(call.table.forward(call.ids)), widen(call.vectors))
                for call in calls
            )

    @torch.no_grad()
    def vectors(self, subject: Subject, inputs: Inputs) -> Tensor:
        """(*the input's shape, width), and zero where nothing is looked up."""
        ids, dtype = inputs.values, subject.precision.exact.storage
        found = torch.zeros(*ids.shape, self.width, dtype=dtype, device=ids.device)
        if self._direct:
            for table, slot in self.slots.items():
                found[..., slot] = table.forward(ids)
            return found
        for rows in subject.chunks(len(inputs)):
            flat = found[rows].view(-1, self.width)
            for call in _lookups(subject, inputs[rows], self.slots):
                own = (call.origin > NONE) & (call.origin <= len(flat))
                flat[call.origin[own] - 1, self.slots[call.table]] = call.vectors[own].to(dtype)
        return found

    def given(self, inputs: Inputs, vectors: Tensor) -> Inputs:
        """The inputs, with these vectors in place of those that the model would look up."""
        return replace(inputs, embedded={self._replacing: vectors})

    def _replacing(self, source: Tensor, vectors: Tensor) -> Any:
        def see(call: Lookup) -> Tensor:
            own = vectors[..., self.slots[call.table]].to(call.vectors.dtype, copy=True)
            if call.direct:
                return own
            own = own.flatten(0, -2)[(call.origin - 1).clamp(min=0)]
            return torch.where(call.origin[..., None] > NONE, own, call.vectors)

        return _watching(self.slots, source, see, blank=True)

    def check(self, subject: Subject, other: Inputs, fix: str) -> None:
        """Given the vectors of `other` ids, the model must answer as it does to those ids."""
        if not self.slots:
            raise NotApplicable(f"Gradients on ids need an `nn.Embedding` that takes them. {fix}")
        held = other if other.values.is_floating_point() else subject.sample
        with subject.without_tf32():
            wanted = subject.answers(other)
            found = subject.answers(self.given(held, self.vectors(subject, other)))
        if self._mixed or not alike(found, wanted):
            raise NotApplicable(
                "The model reads its ids in some other way than by one `nn.Embedding` lookup of each, so "
                f"gradients would miss a part of its response. {fix}"
            )


def _lookups(subject: Subject, inputs: Inputs, tables: Iterable[nn.Module]) -> list[Lookup]:
    calls: list[Lookup] = []

    def see(call: Lookup) -> None:
        # The model may go on to change these in place.
        calls.append(replace(call, ids=call.ids.clone(), vectors=call.vectors.detach().clone()))

    watch = partial(_watching, tables, see=see)
    subject.answers(replace(inputs, embedded={lambda source, _: watch(source): inputs.values}))
    return [call for call in calls if call.origin.any()]
