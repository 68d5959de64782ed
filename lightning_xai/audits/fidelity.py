from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_xai.audits.base import Audit, stat
from lightning_xai.audits.findings import fidelity as findings
from lightning_xai.engine.probe import Probe
from lightning_xai.engine.rows import Rows
from lightning_xai.engine.run import Run
from lightning_xai.engine.summary import Summary
from lightning_xai.metrics import intervals
from lightning_xai.metrics.linearity import Factored, Ridge, linearity, rmse, select
from lightning_xai.reporting.shapes import CLEAN, Shape
from lightning_xai.seeding import generator
from lightning_xai.shifts.kinds import check_loader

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


class SurrogateFidelity(Audit):
    """How well one linear model, fitted to the model's outputs on clean data, mimics it on every split.

    Args:
        fit_on: A loader, or "train" for the training loader. By default the clean split, where each sample
            and its twins are scored by the fit to all the other samples.
    """

    prefix = "fidelity"
    title = "Surrogate fidelity"
    guide = (
        "Does a linear surrogate that mimics the model on clean data still mimic it, and perform like it, "
        "under shift?"
    )

    def __init__(self, fit_on: Any = None, **common: Any) -> None:
        super().__init__(**common)
        if isinstance(fit_on, str) and fit_on != "train":
            raise ValueError(f'`fit_on` takes a loader or "train", not {fit_on!r}.')
        self.fit_on = (
            fit_on if fit_on is None or isinstance(fit_on, str) else check_loader("`fit_on`", fit_on)
        )
        self._factors: _Factors | None = None
        self._surrogate: Ridge | None = None
        self._baseline: Ridge | None = None
        self._row_of: dict[int, int] = {}

    @property
    def headline(self) -> Mapping[str, str]:
        return {
            "linearity": "The share of output variance that the surrogate explains; it can be negative.",
            "accuracy_gap": "The surrogate's accuracy minus the model's; far from 0, they work differently.",
            "rmse_gap": "The surrogate's error minus the model's; far from 0, they work differently.",
        }

    def settings(self) -> dict[str, Any]:
        if self.fit_on is None:
            return {"fit_on": "clean"}
        return {"fit_on": "train" if isinstance(self.fit_on, str) else "loader"}

    def _loader(self, run: Run) -> Any:
        if not isinstance(self.fit_on, str):
            return None if self.fit_on is run.loader else self.fit_on
        loader = run.host.train_loader and run.host.train_loader()
        if loader is None:
            raise ValueError(
                '`fit_on="train"` needs a Trainer with a training loader. Give the loader: `fit_on=loader`.'
            )
        return check_loader("`fit_on`", loader)

    def rehearse(self, probe: Probe) -> None:
        assert isinstance(probe.run, Run)
        self._loader(probe.run)

    def fit(self, run: Run, count: int) -> None:
        loader, width = self._loader(run), run.features.design(run.sample[:1]).shape[1]
        most = min(max(FIT_NUMBERS // width, 256), MAX_FIT_ROWS)
        shape = (run.sample.values[0].numel() if run.sample.is_image else width, CONTROL_OUTPUTS)
        control = torch.from_numpy(generator(run.seed, "control").standard_normal(shape, dtype=np.float32))

        def observe(probe: Probe) -> dict[str, Tensor]:
            design = _design(probe)
            # The control is exactly linear in the full input, of which the design may be a pooled copy.
            full = (
                probe.inputs.values.flatten(1)
                if probe.inputs.values.shape[1:] == run.sample.values.shape[1:] and probe.inputs.is_image
                else design
            )
            linear = (
                full @ control.to(full)
                if full.shape[1] == len(control)
                else design.new_full((len(probe), CONTROL_OUTPUTS), torch.nan)
            )
            return {"_design": design, "_truth": _truth(probe), "_control": linear, **_targets(probe)}

        rows = run.read_ahead(observe, most if loader is not None else min(count, most), loader)
        chosen = _without_copies(rows["_design"], np.flatnonzero(rows["_finite"]))
        fitted = {name: torch.from_numpy(column[chosen]) for name, column in rows.items()}
        self._surrogate = self._baseline = None
        if len(fitted["_design"]) < MIN_FIT_ROWS:
            run.note(f"Surrogate fidelity needs at least {MIN_FIT_ROWS} different finite samples to fit on.")
            return
        keys = _keys(fitted["_design"])
        if self._factors is None or self._factors.keys != keys:
            self._factors = _factor(run, keys, fitted["_design"], fitted["_control"])
        self._row_of = {key: row for row, key in enumerate(keys)}
        self._surrogate = Ridge.fit(self._factors.levels, fitted["_truth"])
        if "_targets" in fitted and bool(fitted["_targets"].isfinite().all()):
            self._baseline = Ridge.fit(self._factors.levels, fitted["_targets"])

    def observe(self, probe: Probe) -> Mapping[str, Tensor]:
        if self._surrogate is None:
            return {}
        # Rows are matched by content, so that no loader gets one scored by a fit that saw it or its twin.
        source = probe.clean if probe.paired and probe.clean else probe
        without = source.remember(
            self, lambda: torch.tensor([self._row_of.get(k, -1) for k in _keys(_design(source))])
        )

        def predict(ridge: Ridge) -> Tensor:
            design = probe.features.coarser(_design(probe), ridge.level)
            assert design is not None
            return ridge.predict(design, without)

        truth, surrogate = _truth(probe).cpu(), predict(self._surrogate)
        scores = {"_truth": truth, "squared_error": (surrogate - truth).square().sum(1)}
        classifies = probe.subject.reading.classifies
        if classifies:
            scores["agreement"] = surrogate.argmax(1) == probe.predictions.cpu()
        if probe.labels is not None:
            labels, answers = probe.labels.cpu(), {"model": truth, "surrogate": surrogate}
            answers |= {"baseline": predict(self._baseline)} if self._baseline else {}
            for name, answer in answers.items():
                if classifies:
                    right = answer.argmax(1) == labels
                    scores[f"accuracy_{name}"] = torch.where(labels < 0, torch.nan, right)
                else:
                    scores[f"squared_error_{name}"] = (answer - labels).square().mean(1)
        return scores

    def summarise(self, summary: Summary) -> Iterable[Shape]:
        if self._surrogate is None or self._factors is None:
            return
        for split, rows in summary.rows.items():
            if (finite := rows["_finite"]).any():
                yield from stat(
                    split, "linearity", linearity(rows["_truth"][finite], rows["squared_error"][finite])
                )
                yield from (_accuracies if "agreement" in rows else _errors)(split, rows)
        yield from stat(CLEAN, "ceiling", self._factors.ceiling)

    def describe(self, summary: Summary) -> Iterable[Shape]:
        return findings.describe(summary)


def _design(probe: Probe) -> Tensor:
    return probe.remember("design", lambda: probe.features.design(probe.inputs).cpu())


def _keys(design: Tensor) -> list[int]:
    return [hash(row.tobytes()) for row in design.numpy()]


def _without_copies(design: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """A sample is not held out while a copy of it stays in the fit."""
    first = np.unique(_keys(torch.from_numpy(design[rows])), return_index=True)[1]
    return rows if len(first) * DISCRETE_REPEATS <= len(rows) else rows[np.sort(first)]


def _truth(probe: Probe) -> Tensor:
    """Logits are centred over the classes, since a shift that they share changes no prediction."""
    if not probe.subject.reading.classifies:
        return probe.outputs
    return probe.logits - probe.logits.mean(1, keepdim=True)


def _targets(probe: Probe) -> dict[str, Tensor]:
    if probe.labels is None:
        return {}
    if not probe.subject.reading.classifies:
        return {"_targets": probe.labels}
    one_hot = torch.nn.functional.one_hot(probe.labels.clamp(min=0), probe.subject.reading.classes)
    return {"_targets": torch.where(probe.labels[:, None] < 0, torch.nan, one_hot)}


def _factor(run: Run, keys: list[int], design: Tensor, control: Tensor) -> _Factors:
    levels: list[Factored] = []
    while (pooled := run.features.coarser(design, len(levels))) is not None:
        levels.append(Factored(pooled))
    if not bool(control.isfinite().all()):
        return _Factors(keys, levels, None)
    squared_error = select(levels, control)[2].square().sum(1)
    return _Factors(keys, levels, linearity(control.numpy(), squared_error.numpy()))


def _accuracies(split: str, rows: Rows) -> Iterable[Shape]:
    for column in ("agreement", "accuracy_model", "accuracy_surrogate", "accuracy_baseline"):
        if column in rows:
            yield from stat(split, column, intervals.share(rows[column]))
    if "accuracy_model" in rows:
        yield from stat(
            split, "accuracy_gap", intervals.mean(rows["accuracy_surrogate"] - rows["accuracy_model"], -1, 1)
        )


def _errors(split: str, rows: Rows) -> Iterable[Shape]:
    known = np.isfinite(rows.get("squared_error_model", np.nan))
    if not known.any():
        return
    names = [name for name in ("model", "surrogate", "baseline") if f"squared_error_{name}" in rows]
    errors = {name: rmse(rows[f"squared_error_{name}"][known]) for name in names}
    for name, error in errors.items():
        yield from stat(split, f"rmse_{name}", intervals.around(*error, low=0))
    (model, of_model), (surrogate, of_surrogate) = errors["model"], errors["surrogate"]
    yield from stat(split, "rmse_gap", intervals.around(surrogate - model, of_surrogate - of_model))
