from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_xai.audits.base import ExplainerAudit, need_two_features
from lightning_xai.audits.stability import findings
from lightning_xai.audits.stability.certificates import certify_rows, check_radii
from lightning_xai.audits.stability.classifiers import MaskClassifier, Plain
from lightning_xai.audits.stability.plans import Guarantee, Sampling
from lightning_xai.audits.stability.smoothing import MAX_VOTES, VOTES, MuS, check_mus, mildly_smoothed
from lightning_xai.core import checks
from lightning_xai.core.probe import Probe
from lightning_xai.core.shapes import Shape
from lightning_xai.engine.rows import means
from lightning_xai.engine.run import Run
from lightning_xai.engine.settings import setting
from lightning_xai.engine.summary import Summary
from lightning_xai.metrics import overlap
from lightning_xai.metrics.intervals import Range

RANDOM = "random"
# Parts of each sample's certificate whose mean says nothing about the explanation.
PER_SAMPLE = ("draws_r", "exact_r", "masked_prediction")


@dataclass(eq=False, repr=False)
class SoftStability(ExplainerAudit):
    """How often the prediction on an explanation's features survives adding a few more.

    Example:
        >>> import torch
        >>> import lightning_xai as xai
        >>> audit = xai.SoftStability(["saliency"], radii=[0, 2], shifts={})
        >>> report = xai.evaluate(torch.nn.Linear(10, 3), [torch.randn(8, 10)], [audit])
        >>> report.scalars()["stability/id/saliency/rate_r0"]
        1.0

    Args:
        radii: The most features that are added.
        epsilon: The most by which a sample's rate may be off.
        delta: The chance that it is off by more.
        top_fraction: The share of features that an explanation selects.
        patch_size: The side of an image's patches. By default 4 at 32 px and 16 at 224 px.
        control: Whether to certify a random explanation too, under the name `random`.
        sampling: `sequential` stops once the guarantee is met. `fixed` makes the paper's number of draws.
        mus: Also give MuS hard certificates, of the model smoothed by keeping this share of the features.
        smoothing: Also certify the model mildly smoothed by keeping each feature with this chance.
        votes: The noisy copies over which `smoothing` votes.
    """

    radii: Sequence[int] = setting((1, 4), lambda name, radii: tuple(sorted(set(check_radii(name, radii)))))
    epsilon: float = 0.1
    delta: float = 0.1
    top_fraction: float = setting(0.25, checks.between, 0.001, 1)
    patch_size: int | None = setting(None, checks.patch_size)
    control: bool = True
    sampling: Sampling = "sequential"
    mus: float | None = setting(None, check_mus)
    smoothing: float | None = setting(None, checks.between, 0.01, 1)
    votes: int = setting(VOTES, checks.whole, 1, MAX_VOTES)

    prefix = "stability"
    title = "Soft stability"
    guide = (
        "Show the model only the features that an explanation selects. Does its prediction hold when a few "
        "more are revealed?"
    )
    default_samples = 24

    def __post_init__(self) -> None:
        super().__post_init__()
        self.guarantee = Guarantee(self.epsilon, self.delta, self.sampling)
        rate = "How often the prediction survives additions of size {} or less; compare random."
        self.headline = {f"rate_r{radius}": rate.format(radius) for radius in self.radii} | {
            "sufficiency": "How often the selected features alone give the full input's prediction."
        }

    def settings(self) -> dict[str, Any]:
        """Without those that change no stat, so that they do not keep runs from being compared."""
        unused = ["control", *["mus"] * (not self.mus), *["smoothing", "votes"] * (not self.smoothing)]
        return {k: v for k, v in super().settings().items() if k not in unused} | {"radii": list(self.radii)}

    def prepare(self, run: Run) -> None:
        run.task.need_classes("Soft stability")
        super().prepare(run)
        run.modality.check_masking(run.subject)
        for note in run.modality.masking_notes(run.subject):
            run.note(note)
        message = "Soft stability needs at least two features. For images, lower `patch_size`."
        need_two_features(run.modality.with_patch_size(self.patch_size), message)

    def observe(self, probe: Probe) -> Mapping[str, Tensor]:
        plain = Plain(probe, probe.modality.with_patch_size(self.patch_size))
        names, selected, usable = self._selections(probe, plain)
        # Every explainer's selections go through the model together.
        rows, selected = np.flatnonzero(usable) % len(probe), selected[usable]
        models: dict[str, MaskClassifier] = {"": plain}
        if self.smoothing:
            models["smoothed_"] = mildly_smoothed(plain, self.smoothing, self.votes)
        if self.mus:
            models["mus_"] = MuS(plain, self.mus)
        scores, certified, own = {}, dict[str, Tensor](), probe.predictions.cpu()
        everyone = np.arange(len(probe))
        for prefix, model in models.items():
            whole = own if model is plain else torch.from_numpy(model.classify(everyone, plain.valid))
            if len(models) > 1 and probe.labels is not None:
                scores[f"{prefix}accuracy"] = probe.task.agree(whole, probe.truth.cpu())
            if model is not plain:
                scores[f"{prefix}agreement"] = probe.task.agree(whole, own)
            if len(rows):
                found, masked = self._certify(model, rows, selected)
                found["sufficiency"] = probe.task.agree(masked, whole[rows])
                certified |= {prefix + name: values for name, values in found.items()}

        degenerate = torch.from_numpy(~usable)
        for column, values in certified.items():
            certified[column] = padded = torch.full((len(usable),), torch.nan)
            padded[usable] = values.float()
            degenerate |= padded.isnan() & column.startswith("rate_r")
        for column, values in (certified | {"degenerate": degenerate}).items():
            scores.update(zip((f"{name}/{column}" for name in names), values.split(len(probe)), strict=True))
        return scores

    def _selections(self, probe: Probe, plain: Plain) -> tuple[list[str], np.ndarray, np.ndarray]:
        """The explainers, their selections one batch after another, and which of those can be certified."""
        # Ties fall in a random order, so that no corner of the input is favoured.
        valid, shuffled = torch.from_numpy(plain.valid), torch.zeros(plain.valid.shape)
        for row, own in enumerate(plain.valid):
            order = probe.generator(row, "order").permutation(own.sum())
            shuffled[row, own] = torch.from_numpy(order).float()
        pool = plain.masked.modality.pool
        importance = {explainer.name: pool(probe.attribution(explainer)).cpu() for explainer in self.active}
        if self.control:
            importance.setdefault(RANDOM, shuffled)
        values, count = torch.cat([*importance.values()]), len(importance)
        valid, shuffled = valid.repeat(count, 1), shuffled.repeat(count, 1)
        usable = overlap.usable(values, valid) & probe.finite.cpu().repeat(count)
        top = overlap.places(values, valid, shuffled) < overlap.top_count(self.top_fraction, valid)[:, None]
        return list(importance), top.numpy(), usable.numpy()

    def _certify(self, model: MaskClassifier, rows: np.ndarray, selected: np.ndarray) -> tuple[Any, Tensor]:
        """Each selection's scores, and the prediction on it."""
        if isinstance(model, MuS):
            prediction, radius = model.certify(rows, selected)
            holds = {r: torch.where(radius.isnan(), torch.nan, (radius > r) | (r == 0)) for r in self.radii}
            return {f"hard_r{r}": own for r, own in holds.items()} | {"radius": radius}, prediction
        found = certify_rows(model, rows, selected, self.radii, self.guarantee)
        hard = torch.where(found.rate.isnan(), torch.nan, found.hard)
        tables = {"rate": found.rate, "hard": hard, "draws": found.samples, "exact": found.exact}
        scores = {f"{name}_r{r}": own[:, i] for name, own in tables.items() for i, r in enumerate(self.radii)}
        scores["masked_prediction"] = torch.where(found.prediction < 0, torch.nan, found.prediction)
        return scores, found.prediction

    def summarise(self, summary: Summary) -> Iterable[Shape]:
        for split, rows in summary.rows.items():
            yield from means(split, rows, self._range)

    def describe(self, summary: Summary) -> Iterable[Shape]:
        names = [name for name in self.explainer_names if name != RANDOM]
        return findings.describe(summary, names, RANDOM, self.radii, self.guarantee)

    def _range(self, name: str) -> Range | None:
        if name.removeprefix("smoothed_").startswith(PER_SAMPLE):
            return None
        return (0, 1 / (2 * self.mus)) if self.mus and name == "mus_radius" else (0, 1)
