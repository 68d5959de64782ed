"""The base of every audit: its settings, and the methods that a pass calls."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from lightning_xai import checks
from lightning_xai.audits.trainer.callback import AuditCallback
from lightning_xai.engine.adapter import Adapter
from lightning_xai.engine.model.precision import full_name
from lightning_xai.engine.probe import Probe
from lightning_xai.engine.rows import Rows, public
from lightning_xai.engine.run import Run
from lightning_xai.engine.sampling.splits import check_shifts
from lightning_xai.engine.summary import Summary
from lightning_xai.explainers import named
from lightning_xai.explainers.base import Explainer, snake_case
from lightning_xai.metrics import intervals
from lightning_xai.metrics.intervals import Estimate
from lightning_xai.reporting.report import Report
from lightning_xai.reporting.shapes import Shape, Stat
from lightning_xai.shifts.kinds import Shift, check_loader

MAX_SAMPLES = 10_000_000
# The least and the most that a score can be. Its interval keeps within them.
Range = tuple[float, float]


def _adapter(adapter: Any) -> Adapter:
    if not isinstance(adapter, Adapter):
        raise TypeError(f"`adapter` must be an `Adapter`, not {type(adapter).__name__}.")
    return adapter


COMMON = {
    "shifts": check_shifts,
    "data": lambda loader: check_loader("`data`", loader),
    "adapter": _adapter,
    "max_samples": lambda count: checks.whole("max_samples", count, 1, MAX_SAMPLES),
    "every_n_epochs": lambda count: checks.whole("every_n_epochs", count, 1, 1_000_000),
    "seed": lambda seed: checks.whole("seed", seed, 0, 2**63 - 1),
    "chunk_size": lambda count: checks.whole("chunk_size", count, 1, 1_000_000),
    "precision": full_name,
    "report_dir": Path,
}


class Audit(AuditCallback):
    """A Lightning callback that can also be handed to `evaluate`.

    A new audit writes `observe`, and `summarise` if it wants more than the mean of each score.

    Args:
        shifts: Named shifts. By default the datamodule's `shifts`, else the Trainer's further loaders, else
            for images a few corruptions.
        data: The clean loader. By default the Trainer's first validation or test loader.
        adapter: How to call the model and read batches and outputs, where that is not plain.
        max_samples: The most samples of each split.
        every_n_epochs: How often to run during `fit`. By default at every validation.
        seed: Chooses the samples and all other randomness. By default 0.
        chunk_size: The most inputs in one model call. By default set by their size.
        precision: One of Lightning's names. By default the Trainer's, or the model's own.
        name: Replaces the key prefix.
        report_dir: Where a Trainer's reports go, under `xai/`. By default the logger's folder.
    """

    prefix: ClassVar[str] = ""
    title: ClassVar[str] = ""
    guide: ClassVar[str] = ""
    default_samples: ClassVar[int] = 2000
    # Whether a twin is explained for the class predicted on its clean sample, rather than for its own.
    follows_twin: ClassVar[bool] = False

    def __init__(
        self,
        *,
        shifts: Mapping[str, Shift] | None = None,
        data: Any = None,
        adapter: Adapter | None = None,
        max_samples: int | None = None,
        every_n_epochs: int | None = None,
        seed: int | None = None,
        chunk_size: int | None = None,
        precision: str | int | None = None,
        name: str | None = None,
        report_dir: str | Path | None = None,
    ) -> None:
        self.name = checks.key_part("an audit", name or self.prefix or snake_case(type(self).__name__))
        self.adopt(
            shifts=shifts,
            data=data,
            adapter=adapter,
            max_samples=max_samples,
            every_n_epochs=every_n_epochs,
            seed=seed,
            chunk_size=chunk_size,
            precision=precision,
            report_dir=report_dir,
        )

    shifts: dict[str, Shift] | None = None
    data: Iterable[Any] | None = None
    adapter: Adapter | None = None
    max_samples: int | None = None
    every_n_epochs: int | None = None
    seed: int | None = None
    chunk_size: int | None = None
    precision: str | None = None
    report_dir: Path | None = None

    report: Report | None = None
    # Whether to leave it out, with a note, where it has no meaning. Otherwise that is an error.
    optional = False
    # The explainers in use, once `prepare` has seen the model.
    active: Sequence[Explainer] = ()

    @property
    def headline(self) -> Mapping[str, str]:
        """The stats that summaries show, each with a sentence on how to read it. By default all."""
        return {}

    def adopt(self, **settings: Any) -> None:
        """Take the common settings that this audit has not set itself."""
        for name, value in settings.items():
            if name not in COMMON:
                raise TypeError(f"{name!r} is not a common setting. Choose from: {', '.join(COMMON)}.")
            if value is not None and getattr(self, name) is None:
                setattr(self, name, COMMON[name](value))

    def settings(self) -> dict[str, Any]:
        """The audit's own settings as JSON values, for the report."""
        return {}

    def prepare(self, run: Run) -> None:
        """Settle what depends on the model. Raise `NotApplicable` where the audit has no meaning."""

    def observes(self, run: Run, split: str, shift: Shift) -> bool:
        return True

    def twin_count(self, run: Run, count: int) -> int:
        """How many of its `count` clean samples it wants the twins of."""
        return count

    def rehearse(self, probe: Probe) -> None:
        """A cheap trial on two clean samples, before training starts."""
        self.observe(probe)

    def fit(self, run: Run, count: int) -> None:
        """Fit to clean data before the pass, with `run.read_ahead`."""

    def observe(self, probe: Probe) -> Mapping[str, Tensor]:
        """One number for each sample under `stat` or `explainer/stat`; NaN leaves a sample out."""
        raise NotImplementedError

    def summarise(self, summary: Summary) -> Iterable[Shape]:
        """The stats of each split."""
        for split, rows in summary.rows.items():
            for column in public(rows):
                yield from stat(split, column, mean_of(rows[column]))

    def describe(self, summary: Summary) -> Iterable[Shape]:
        """Figures and findings, once `summary` holds the stats."""
        return ()

    def target(self, probe: Probe) -> Tensor | None:
        return probe.clean.predictions if self.follows_twin and probe.paired and probe.clean else None


class ExplainerAudit(Audit):
    """An audit of attribution maps.

    Args:
        explainers: Explainers or their names. By default saliency, and what suits the architecture.
    """

    def __init__(self, explainers: Sequence[str | Explainer] | None = None, **common: Any) -> None:
        super().__init__(**common)
        self.explainers = None if explainers is None else named.all_named(explainers)

    def prepare(self, run: Run) -> None:
        for explainer in self.explainers or ():
            explainer.check(run)
        self.active = self.explainers or run.default_explainers
        if run.subject.reading.width > 1 and not run.subject.reading.classifies:
            run.note("The regressor has several outputs, and explanations are of its first.")

    def rehearse(self, probe: Probe) -> None:
        for explainer in self.active:
            probe.head(1).attribution(explainer)

    def settings(self) -> dict[str, Any]:
        return {"explainers": {explainer.name: repr(explainer) for explainer in self.active}}


def need_classifier(run: Run, measure: str) -> None:
    if not run.subject.reading.classifies:
        raise checks.NotApplicable(f"{measure} is about predicted classes, and this model is a regressor.")


def mean_of(values: np.ndarray) -> Estimate | None:
    """The mean with its interval, which for yes-or-no scores stays within [0, 1]."""
    binary = np.isin(values[np.isfinite(values)], (0, 1)).all()
    return intervals.share(values) if binary else intervals.mean(values)


def stat(split: str, column: str, estimate: Estimate | None) -> Iterator[Stat]:
    """The stat under `stat` or `explainer/stat`; nothing where no sample was valid."""
    if estimate is not None:
        explainer, _, name = column.rpartition("/")
        yield Stat(split, explainer, name, *estimate)


def means(split: str, rows: Rows, range_of: Callable[[str], Range | None]) -> Iterator[Stat]:
    """The count of `degenerate` maps, and the mean of each other score for which `range_of` gives a range."""
    for column in public(rows):
        name, values = column.rpartition("/")[2], rows[column]
        if name == "degenerate":
            yield from stat(split, column, Estimate(float((values != 0).sum()), None, None, len(values)))
        elif limits := range_of(name):
            yield from stat(split, column, intervals.mean(values, *limits))
