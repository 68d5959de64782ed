"""What a pass asks of an audit."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any, ClassVar

from torch import Tensor

from lightning_xai.core import checks
from lightning_xai.core.explainer import Explainer, plain_text, snake_case
from lightning_xai.core.probe import Probe
from lightning_xai.core.shapes import Shape
from lightning_xai.engine.rows import means
from lightning_xai.engine.run import Run
from lightning_xai.engine.settings import COMMON, Settings
from lightning_xai.engine.summary import Summary
from lightning_xai.reporting.report import Report

ARGS = "\nArgs:\n"


class BaseAudit(Settings):
    """All of `Audit` but Lightning's hooks."""

    # The default `name`, and the section's title and opening question in the report.
    prefix: ClassVar[str] = ""
    title: ClassVar[str] = ""
    guide: ClassVar[str] = ""
    default_samples: ClassVar[int] = 2000
    # Whether a twin is explained for its clean sample's target, rather than for its own.
    follows_twin: ClassVar[bool] = False
    # How to combine a stat over a ladder's corruptions, where a mean would be wrong.
    over_ladder: ClassVar[Mapping[str, Callable[[list[float]], float]]] = {}
    # The stats that summaries show, each with a sentence on how to read it. By default all.
    headline: Mapping[str, str] = {}

    name: str
    report: Report | None = None
    # Whether to leave it out, with a note, where it has no meaning. Otherwise that is an error.
    optional = False
    # The explainers that `observe` will use. Those that need one backward pass then share it.
    active: Sequence[Explainer] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        """Ends the docstring with the inherited settings, so that `help` shows them all."""
        super().__init_subclass__(**options)
        own, *earlier = (inspect.cleandoc(base.__doc__ or "") for base in cls.__mro__)
        inherited = next((doc.partition(ARGS)[2] for doc in earlier if ARGS in doc), "")
        cls.__doc__ = own + ("\n" if ARGS in own else "\n" + ARGS) + inherited

    def __post_init__(self) -> None:
        super().__post_init__()
        self.name = checks.key_part("an audit", self.name or self.prefix or snake_case(type(self).__name__))

    def settings(self) -> dict[str, Any]:
        """Its own settings as JSON values. Two runs are compared only where these are equal."""
        own = {one.name: getattr(self, one.name) for one in fields(self) if one.name not in COMMON}
        return {k: v if isinstance(v, int | float | str | None) else plain_text(v) for k, v in own.items()}

    def prepare(self, run: Run) -> None:
        """Settle what depends on the model. Raise `NotApplicable` where the audit has no meaning."""

    def fit(self, run: Run) -> None:
        """Fit to clean data with `run.read_ahead`, once every audit is prepared."""

    def observe(self, probe: Probe) -> Mapping[str, Tensor]:
        """One number for each sample under `stat` or `explainer/stat`; NaN leaves a sample out."""
        raise NotImplementedError

    def summarise(self, summary: Summary) -> Iterable[Shape]:
        """The stats of each split. By default the mean of each score."""
        for split, rows in summary.rows.items():
            yield from means(split, rows)

    def describe(self, summary: Summary) -> Iterable[Shape]:
        """Figures and findings, once `summary` holds the stats."""
        return ()
