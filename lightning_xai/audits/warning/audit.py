import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_xai.audits.warning import copies, findings
from lightning_xai.audits.warning.detector import READING, Detector, as_saved, fingerprint
from lightning_xai.audits.warning.scorer import SCORE, Scorer
from lightning_xai.audits.warning.signature import Readout, choose_readers, views
from lightning_xai.core import checks
from lightning_xai.core.probe import Probe
from lightning_xai.core.shapes import CLEAN, Shape
from lightning_xai.engine.rows import Rows, stat
from lightning_xai.engine.run import Run
from lightning_xai.engine.settings import setting
from lightning_xai.engine.summary import Summary
from lightning_xai.metrics import intervals
from lightning_xai.metrics.intervals import Estimate
from lightning_xai.trainer.callback import Audit

# A third of the clean samples fits the detector and another sets its threshold, up to this many each.
MAX_PART = 2000
MIN_PART = 2
NOTABLE_COPIES = 0.05
RIVALS = ("msp", "energy", "activations", "input")


def _check_file(name: str, path: str | Path) -> Path:
    if (path := Path(path).expanduser()).is_dir():
        raise ValueError(f"`{name}` names a file, such as {path / 'detector.safetensors'}, not a folder.")
    return path


@dataclass(eq=False, repr=False)
class EarlyWarning(Audit):
    """Flags samples, and whole splits, that are unlike the clean data. It needs no label and no clean twin.

    A third of the clean samples is reported on, a second fits the detector, and the last sets its threshold.
    After a run, `detector` holds the `Detector`, which judges new batches and can be saved.

    Example:
        >>> import torch
        >>> import lightning_xai as xai
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3))
        >>> report = xai.evaluate(model, [torch.randn(300, 4)], [audit := xai.EarlyWarning()], shifts={})
        >>> audit.detector(model, torch.randn(32, 4) + 5).alarm
        True

    Args:
        false_alarm_rate: The share of clean samples that may be flagged, and of clean splits that may alarm.
        save_to: A file to which each pass writes the detector.
    """

    false_alarm_rate: float = setting(0.05, checks.between, 0.001, 0.5)
    save_to: str | Path | None = setting(None, _check_file)

    prefix = "warning"
    title = "Early warning"
    guide = (
        "With no label and no clean twin, can shifted samples, and the model's failures on them, be spotted?"
    )
    default_samples = 1500
    headline = {
        "flagged": "The share of samples flagged; on clean data it should be near the false-alarm rate.",
        "auroc": "How well the score tells shifted samples from clean ones; 0.5 is chance.",
        "auroc_msp": "The same for the model's own confidence, which costs nothing.",
        "auroc_activations": "The same for this detector with no gradients: explanations add the rest.",
        "alarm": "1 where the split as a whole differs from clean data, by a permutation test.",
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self._detector: Detector | None = None
        self._readers: dict[str, Readout] = {}
        self._used = range(0)  # The positions of the clean samples that the detector has seen.
        self._copies = np.empty(0, int)  # Those of the clean samples that repeat another.

    @property
    def detector(self) -> Detector:
        """The detector of the latest pass."""
        if self._detector is None:
            raise RuntimeError(
                "No detector has been fitted in this process. Run the audit on enough clean samples first. "
                "With spawned ranks, set `save_to=path` and read it with `Detector.load(path)`."
            )
        return self._detector

    def settings(self) -> dict[str, Any]:
        return {"false_alarm_rate": self.false_alarm_rate}

    def prepare(self, run: Run) -> None:
        self._readers = choose_readers(run.subject)
        if not self._readers:
            run.note(
                "Early warning found no hidden layer with a gradient, so it reads only inputs and outputs."
            )
        # Not through `active`, which would have them run on twins that are not scored.
        for reader in self._readers.values():
            run.share(reader)
        count = min(run.count, run.total)
        self._used, self._detector = _used(count), None
        if self._used.stop == count:
            # Twins of the samples that the detector has seen are not scored.
            run.twins = self._used.start
        if run.rehearsal:
            views(run.probe.head(2), self._readers)

    def fit(self, run: Run) -> None:
        start, part = self._used.start, len(self._used) // 2

        def observe(probe: Probe) -> dict[str, Tensor]:
            seen = {f"_view/{name}": view for name, view in views(probe, self._readers).items()}
            return {"_point": copies.points(probe), **seen}

        rows = run.read_ahead(observe, self._used.stop)
        rows = _some(rows, rows["_finite"])
        original = copies.originals(rows["_point"])
        self._copies = rows["_position"][~original]
        # Among few columns, a few samples lie that close by chance.
        if len(self._copies) > NOTABLE_COPIES * len(original):
            run.note(
                f"Early warning left out {len(self._copies):,} of {len(original):,} clean samples, which "
                "are copies or near-copies of others."
            )
        fitted, held_out = (_part(_some(rows, original), first, part) for first in (start, start + part))
        if min(len(fitted["input"]), len(held_out["input"])) < MIN_PART:
            run.note(f"Early warning needs at least {3 * MIN_PART} different finite clean samples.")
            return
        scorer = Scorer.fit(fitted, held_out)
        if not self._can_flag(scorer):
            count = min(run.count, run.total) - len(self._copies)
            run.note(
                f"Early warning can flag no single sample at a false-alarm rate of "
                f"{self.false_alarm_rate:g} from {count} clean samples. It needs "
                f"at least {3 * math.ceil(1 / self.false_alarm_rate - 1)}."
            )
        stated = {name: getattr(run.stated, name) for name in READING}
        self._detector = Detector(
            false_alarm_rate=self.false_alarm_rate,
            weights=fingerprint(run.model),
            shape=list(run.modality.shape),
            output=run.adapter.output or "logits",
            forward=as_saved(run.stated.forward),
            stated={name: as_saved(value) for name, value in stated.items() if value is not None},
            readers=self._readers,
            scorer=scorer,
        )
        if self.save_to is not None and run.runtime.ranks.rank == 0:
            self._detector.save(self.save_to)

    def observe(self, probe: Probe) -> Mapping[str, Tensor]:
        if self._detector is None:
            return {}
        unseen, columns = torch.ones(len(probe), dtype=torch.bool), {}
        if probe.shift is None or probe.paired:
            used = (probe.position >= self._used.start) & (probe.position < self._used.stop)
            unseen = torch.from_numpy(~used & ~np.isin(probe.position, self._copies))
        else:
            columns["_point"] = copies.points(probe)
        scorer = self._detector.scorer
        sketch = scorer.state["clean.sketch"]
        sketch = sketch.new_zeros(len(probe), sketch.shape[1])
        if not unseen.any():
            return {"_sketch": sketch}
        end = int(unseen.nonzero()[-1]) + 1
        scores, sketch[:end] = scorer.score(views(probe.head(end), self._readers))
        scores["flagged"] = (scorer.p_values(scores[SCORE]) <= self.false_alarm_rate).double()
        columns["_sketch"] = sketch
        for name, values in scores.items():
            padded = torch.cat([values, values.new_zeros(len(probe) - end)])
            columns[f"_{name}" if name in RIVALS else name] = padded.masked_fill(~unseen, torch.nan)
        return columns

    def summarise(self, summary: Summary) -> Iterable[Shape]:
        if self._detector is None or SCORE not in summary.rows[CLEAN]:
            return
        clean = _scored(summary.rows[CLEAN])
        for split, rows in summary.rows.items():
            if SCORE in rows and len((rows := _scored(rows))[SCORE]):
                yield from self._stats(split, rows, clean)

    def _stats(self, split: str, rows: Rows, clean: Rows) -> Iterable[Shape]:
        scorer, failed = self.detector.scorer, rows["_correct"] == 0
        sketch = torch.from_numpy(rows["_sketch"])
        if "_point" in rows:
            sketch = copies.window(sketch, rows["_point"])
        elif len(self._copies):
            # The samples beyond those that were read ahead were not searched for copies.
            sketch = sketch[: int((rows["_position"] < self._used.start).sum())]
        p_value = scorer.shift_p_value(sketch)
        yield from stat(split, "p_value", Estimate(p_value, None, None, len(failed)))
        alarm = float(p_value <= self.detector.alarm_level)
        yield from stat(split, "alarm", Estimate(alarm, None, None, len(failed)))
        yield from stat(split, "flagged", intervals.share(rows["flagged"]))
        yield from stat(split, "flagged_correct", intervals.share(rows["flagged"][rows["_correct"] == 1]))
        for name in (SCORE, *RIVALS):
            column, suffix = (name, "") if name == SCORE else (f"_{name}", f"_{name}")
            if column not in rows:
                continue
            if split != CLEAN:
                yield from stat(split, f"auroc{suffix}", intervals.auroc(clean[column], rows[column]))
            flagged = scorer.p_values(torch.from_numpy(rows[column]), name).numpy() <= self.false_alarm_rate
            yield from stat(split, f"caught{suffix}", intervals.share(flagged[failed]))

    def describe(self, summary: Summary) -> Iterable[Shape]:
        can_flag = self._detector is not None and self._can_flag(self._detector.scorer)
        return findings.describe(summary, self.false_alarm_rate, can_flag)

    def _can_flag(self, scorer: Scorer) -> bool:
        return 1 / (scorer.held_out + 1) <= self.false_alarm_rate


def _used(count: int) -> range:
    """The reported samples come first, where audits that take fewer have their gradients already."""
    part = min(count // 3, MAX_PART)
    start = min(count - 2 * part, MAX_PART)
    return range(start, start + 2 * part)


def _part(rows: Rows, first: int, count: int) -> dict[str, Tensor]:
    chosen = (rows["_position"] >= first) & (rows["_position"] < first + count)
    return {
        name.removeprefix("_view/"): torch.from_numpy(column[chosen])
        for name, column in rows.items()
        if name.startswith("_view/")
    }


def _some(rows: Rows, kept: np.ndarray) -> Rows:
    return {name: column[kept] for name, column in rows.items()}


def _scored(rows: Rows) -> Rows:
    return _some(rows, np.isfinite(rows[SCORE]))
