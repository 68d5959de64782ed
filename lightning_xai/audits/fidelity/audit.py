from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_xai.audits.fidelity import findings
from lightning_xai.audits.fidelity.ridge import Factored, Folds, Ridge, linearity, mean_filled, select
from lightning_xai.core.probe import Probe
from lightning_xai.core.seeding import generator
from lightning_xai.core.shapes import CLEAN, Shape
from lightning_xai.engine.rows import Rows, stat
from lightning_xai.engine.run import Run
from lightning_xai.engine.settings import setting
from lightning_xai.engine.summary import Summary
from lightning_xai.metrics import intervals
from lightning_xai.metrics.quality import Metric
from lightning_xai.shifts.loaded import check_loader
from lightning_xai.trainer.callback import Audit

# The surrogate is fitted on as many rows as make this many numbers. Further rows are only scored.
FIT_NUMBERS = 2048 * 3072
MAX_FIT_ROWS = 50_000
MIN_FIT_ROWS = 3
CONTROL_OUTPUTS = 4
# Where rows recur this often on average, the inputs are discrete and an equal row is a new sample.
DISCRETE_REPEATS = 8


@dataclass
class _Factors:
    """What depends on the inputs alone, and so lasts from one epoch to the next."""

    keys: list[int]
    levels: list[Factored]
    ceiling: intervals.Estimate | None


def _check_fit_on(name: str, fit_on: Any) -> Any:
    if isinstance(fit_on, str) and fit_on != "train":
        raise ValueError(f'`{name}` takes a loader or "train", not {fit_on!r}.')
    return fit_on if isinstance(fit_on, str) else check_loader(f"`{name}`", fit_on)


@dataclass(eq=False, repr=False)
class SurrogateFidelity(Audit):
    """How well one linear model, fitted to the model's outputs on clean data, mimics it on every split.

    Example:
        >>> import torch
        >>> import lightning_xai as xai
        >>> report = xai.evaluate(torch.nn.Linear(4, 3), [torch.randn(64, 4)], [xai.SurrogateFidelity()], {})
        >>> round(report.scalars()["fidelity/id/linearity"], 2)
        1.0

    Args:
        fit_on: A loader, or "train" for the training loader. By default the clean split, where each sample
            and its twins are scored by the fit to all the other samples.
    """

    fit_on: Any = setting(None, _check_fit_on)

    prefix = "fidelity"
    title = "Surrogate fidelity"
    guide = (
        "Does a linear surrogate that mimics the model on clean data still mimic it, and perform like it, "
        "under shift?"
    )
    headline = {
        "linearity": "The share of output variance that the surrogate explains; it can be negative.",
        "accuracy_gap": "The surrogate's accuracy minus the model's; far from 0, they work differently.",
        "rmse_gap": "The surrogate's error minus the model's; far from 0, they work differently.",
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self._factors: _Factors | None = None
        self._fits: dict[str, Ridge | Folds] = {}
        self._row_of: dict[int, int] = {}

    def settings(self) -> dict[str, Any]:
        if self.fit_on is None:
            return {"fit_on": "clean"}
        return {"fit_on": "train" if isinstance(self.fit_on, str) else "loader"}

    def _loader(self, run: Run) -> Any:
        if not isinstance(self.fit_on, str):
            return None if self.fit_on is run.loader else self.fit_on
        loader = run.runtime.train_loader and run.runtime.train_loader()
        if loader is None:
            raise ValueError(
                '`fit_on="train"` needs a Trainer with a training loader. Give the loader: `fit_on=loader`.'
            )
        return check_loader("`fit_on`", loader)

    def prepare(self, run: Run) -> None:
        self._fits = {}
        if run.rehearsal:
            self._loader(run)

    def fit(self, run: Run) -> None:
        modality, loader, count = run.modality, self._loader(run), run.count
        design = modality.design(one := modality.sample[:1])
        most = min(max(FIT_NUMBERS // design.shape[1], 256), MAX_FIT_ROWS)
        shape = (modality.unpooled(one, design).shape[1], CONTROL_OUTPUTS)
        control = torch.from_numpy(generator(run.seed, "control").standard_normal(shape, dtype=np.float32))

        def observe(probe: Probe) -> dict[str, Tensor]:
            # The control is exactly linear in the full input, of which the design may be a pooled copy.
            full = modality.unpooled(probe.inputs, _design(probe))
            fits = full.shape[1] == len(control)
            linear = full @ control.to(full) if fits else torch.full((len(full), CONTROL_OUTPUTS), torch.nan)
            labels = {} if probe.labels is None else {"_targets": probe.task.linear_labels(probe.labels)}
            truth = probe.task.linear(probe.outputs)
            return {"_design": _design(probe), "_truth": truth, "_control": linear, **labels}

        rows = run.read_ahead(observe, most if loader is not None else min(count, most), loader)
        chosen = _without_copies(rows["_design"], np.flatnonzero(rows["_finite"]))
        fitted = {name: torch.from_numpy(column[chosen]) for name, column in rows.items()}
        if len(fitted["_design"]) < MIN_FIT_ROWS:
            run.note(f"Surrogate fidelity needs at least {MIN_FIT_ROWS} different finite samples to fit on.")
            return
        keys = _keys(fitted["_design"])
        if self._factors is None or self._factors.keys != keys:
            self._factors = _factor(run, keys, fitted["_design"], fitted["_control"])
        self._row_of = {key: row for row, key in enumerate(keys)}
        truth, masked = fitted["_truth"], fitted["_truth"].isnan()
        self._fits["surrogate"] = (
            Ridge.fit(self._factors.levels, truth.nan_to_num(0))
            if bool((masked == masked[0]).all())
            else Folds.fit(lambda rows: _levels(run, fitted["_design"][rows]), truth, run.task.linear_like)
        )
        if "_targets" in fitted and bool(fitted["_targets"].isfinite().all()):
            self._fits["baseline"] = Ridge.fit(self._factors.levels, fitted["_targets"])

    def observe(self, probe: Probe) -> Mapping[str, Tensor]:
        if not self._fits:
            return {}
        # Rows are matched by content, so that no loader gets one scored by a fit that saw it or its twin.
        source = probe.clean if probe.paired and probe.clean else probe
        keys = source.remember("design keys", lambda: _keys(_design(source)))
        without = torch.tensor([self._row_of.get(key, -1) for key in keys])

        def design_at(level: int) -> Tensor:
            design = probe.modality.coarser(_design(probe), level)
            assert design is not None
            return design

        task, target, truth = probe.task, probe.target.cpu(), probe.task.linear(probe.outputs).cpu()
        answers = {"model": truth}
        for name, fit in self._fits.items():
            answers[name] = task.linear_like(fit.predict(design_at, without), truth)
        missed = (answers["surrogate"] - truth).masked_fill(truth.isnan(), 0)
        scores = {"_truth": truth, "squared_error": missed.square().sum(1)}
        agreement = task.agree(task.linear_predict(answers["surrogate"], target), probe.predictions.cpu())
        if not agreement.isnan().all():
            scores["agreement"] = agreement
        if probe.labels is not None:
            for name, answer in answers.items():
                scores[f"{task.metric.term}_{name}"] = task.linear_quality(answer, probe.labels.cpu(), target)
        return scores

    def summarise(self, summary: Summary) -> Iterable[Shape]:
        if not self._fits or self._factors is None:
            return
        for split, rows in summary.rows.items():
            if (finite := rows["_finite"]).any():
                truth = mean_filled(torch.from_numpy(rows["_truth"][finite]), summary.run.task.linear_like)
                # The findings compare twins by the same numbers.
                rows["_truth"][finite] = truth.numpy()
                score = linearity(truth.numpy(), rows["squared_error"][finite])
                yield from stat(split, "linearity", score)
                yield from stat(split, "agreement", intervals.share(rows.get("agreement", np.empty(0))))
                yield from _quality(split, rows, summary.run.task.metric)
        yield from stat(CLEAN, "ceiling", self._factors.ceiling)

    def describe(self, summary: Summary) -> Iterable[Shape]:
        return findings.describe(summary)


def _design(probe: Probe) -> Tensor:
    return probe.remember("design", lambda: probe.modality.design(probe.inputs).cpu())


def _keys(design: Tensor) -> list[int]:
    return [hash(row.tobytes()) for row in design.numpy()]


def _without_copies(design: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """A sample is not held out while a copy of it stays in the fit."""
    first = np.unique(_keys(torch.from_numpy(design[rows])), return_index=True)[1]
    return rows if len(first) * DISCRETE_REPEATS <= len(rows) else rows[np.sort(first)]


def _levels(run: Run, design: Tensor) -> list[Factored]:
    levels: list[Factored] = []
    while (pooled := run.modality.coarser(design, len(levels))) is not None:
        levels.append(Factored(pooled))
    return levels


def _factor(run: Run, keys: list[int], design: Tensor, control: Tensor) -> _Factors:
    levels = _levels(run, design)
    if not bool(control.isfinite().all()):
        return _Factors(keys, levels, None)
    squared_error = select(levels, control)[2].square().sum(1)
    return _Factors(keys, levels, linearity(control.numpy(), squared_error.numpy()))


def _quality(split: str, rows: Rows, metric: Metric) -> Iterable[Shape]:
    known = np.isfinite(rows.get(f"{metric.term}_model", np.nan))
    if known.any():
        names = [name for name in ("model", "surrogate", "baseline") if f"{metric.term}_{name}" in rows]
        terms = {name: rows[f"{metric.term}_{name}"][known] for name in names}
        for name, own in terms.items():
            yield from stat(split, f"{metric.name}_{name}", metric.pooled(own))
        yield from stat(split, f"{metric.name}_gap", metric.gap(terms["surrogate"], terms["model"]))
