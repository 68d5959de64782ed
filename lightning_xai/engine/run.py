"""One audit's part in a pass."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

from lightning_xai.core.probe import Probe
from lightning_xai.core.shift import Shift
from lightning_xai.core.trace import OnePassExplainer
from lightning_xai.engine.rows import Rows
from lightning_xai.engine.source import ProbeSource


class Run:
    """What an audit is given in `prepare` and `fit`, and finds as `summary.run`.

    Attributes:
        model: The user's module; `subject` is that model as audits call it, with its `task` and `modality`.
        adapter: Filled in with every guess. `stated` is the one that the user gave.
        loader: The clean loader, which has `total` samples. `probe` holds the first few.
        count: The most samples of each split that this audit sees.
        twins: The same for a paired split. `prepare` may lower it.
        shifts: This audit's shifts, by name. `prepare` may drop some.
        rehearsal: Whether this is only the trial before training, in which `fit` is not called.
    """

    def __init__(self, source: ProbeSource, count: int, shifts: Mapping[str, Shift]) -> None:
        self.subject, self.adapter, self.stated = source.subject, source.adapter, source.stated
        self.model, self.task, self.modality = source.model, self.subject.task, self.subject.modality
        self.loader, self.total, self.seed = source.loader, len(source.clean), source.seed
        self.count, self.twins, self.shifts = count, count, dict(shifts)
        self.runtime, self.rehearsal, self._source = source.runtime, source.runtime.rehearsal, source

    @property
    def probe(self) -> Probe:
        return self._source.make_probe(self._source.first)

    def note(self, text: str) -> None:
        """Tell the user what was left out, and why."""
        self._source.note(text)

    def share(self, explainer: OnePassExplainer) -> None:
        """Have the shared backward pass of this audit's samples serve this explainer too."""
        self._source.shared.append((explainer, self.count))

    def read_ahead(
        self, observe: Callable[[Probe], dict[str, Tensor]], count: int, loader: Iterable[Any] | None = None
    ) -> Rows:
        """`observe` of the first `count` samples of the clean loader or of another, from all ranks."""
        return self._source.read_ahead(observe, count, loader)
