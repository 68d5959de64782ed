from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_xai import checks
from lightning_xai.audits.base import ExplainerAudit, Range, means, need_classifier
from lightning_xai.audits.findings import stability as findings
from lightning_xai.audits.findings import stability_variants
from lightning_xai.engine.probe import Probe
from lightning_xai.engine.run import Run
from lightning_xai.engine.stability.certificates import MuS, certify_rows, check_radii, mildly_smoothed
from lightning_xai.engine.stability.classifiers import Classifier, Plain, classify
from lightning_xai.engine.summary import Summary
from lightning_xai.explainers.base import Explainer
from lightning_xai.features.base import Features
from lightning_xai.features.masking import Masked, check_maskable, moved_by_left_padding, with_patch_size
from lightning_xai.features.patches import check_patch_size
from lightning_xai.metrics import noise, overlap
from lightning_xai.metrics.faithfulness import places
from lightning_xai.metrics.plans import Guarantee, Sampling
from lightning_xai.reporting.shapes import Shape

RANDOM = "random"
# Parts of each sample's certificate whose mean says nothing about the explanation.
PER_SAMPLE = ("draws_r", "exact_r", "masked_prediction")


class SoftStability(ExplainerAudit):
    """How often the prediction on an explanation's features survives adding a few more.

    Args:
        explainers: Explainers or their names. By default saliency, and what suits the architecture.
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

    prefix = "stability"
    title = "Soft stability"
    guide = (
        "Show the model only the features that an explanation selects. Does its prediction hold when a few "
        "more are revealed?"
    )
    default_samples = 24

    def __init__(
        self,
        explainers: Sequence[str | Explainer] | None = None,
        radii: Sequence[int] = (1, 4),
        epsilon: float = 0.1,
        delta: float = 0.1,
        top_fraction: float = 0.25,
        patch_size: int | None = None,
        control: bool = True,
        sampling: Sampling = "sequential",
        mus: float | None = None,
        smoothing: float | None = None,
        votes: int = noise.VOTES,
        **common: Any,
    ) -> None:
        super().__init__(explainers, **common)
        self.guarantee = Guarantee(epsilon, delta, sampling)
        self.radii, self.epsilon, self.delta = tuple(sorted(set(check_radii(radii)))), epsilon, delta
        self.top_fraction = checks.between("top_fraction", top_fraction, 0.001, 1)
        self.patch_size = check_patch_size(patch_size)
        self.control, self.sampling = control, sampling
        self.mus = None if mus is None else noise.check_mus(mus)
        if smoothing is not None:
            noise.check_smoothing(smoothing, votes)
        self.smoothing, self.votes = smoothing, votes

    @property
    def headline(self) -> Mapping[str, str]:
        rates = {
            f"rate_r{r}": f"How often the prediction survives additions of size {r} or less; compare random."
            for r in self.radii
        }
        return {
            **rates,
            "sufficiency": "How often the selected features alone give the full input's prediction.",
        }

    def settings(self) -> dict[str, Any]:
        names = ["epsilon", "delta", "top_fraction", "patch_size", "sampling"]
        names += ["mus"] * bool(self.mus) + ["smoothing", "votes"] * bool(self.smoothing)
        own = {name: getattr(self, name) for name in names}
        return {**super().settings(), "radii": list(self.radii), **own}

    def prepare(self, run: Run) -> None:
        need_classifier(run, "Soft stability")
        super().prepare(run)
        check_maskable(run.subject, run.features)
        if moved_by_left_padding(run.subject, run.sample):
            run.note(
                "The texts are padded on the left, and that changes this model's output, so its results "
                'depend on the other texts in a batch. Tokenise with `padding_side="right"`.'
            )
        features = with_patch_size(run.features, self.patch_size)
        if not run.sample.is_text and features.valid(run.sample[:1]).shape[1] < 2:
            raise checks.NotApplicable(
                "Soft stability needs at least two features. For images, lower `patch_size`."
            )

    def observe(self, probe: Probe) -> Mapping[str, Tensor]:
        features = with_patch_size(probe.features, self.patch_size)
        plain = Plain(Masked(probe.subject, features, probe.inputs))
        names, selected, usable = self._selections(probe, features, plain.valid)
        # Every explainer's selections go through the model together.
        rows, selected = np.flatnonzero(usable) % len(probe), selected[usable]
        full = probe.predictions.cpu()
        scores = _accuracy(probe, full) if self.mus or self.smoothing else {}
        certified: dict[str, Tensor] = {}
        if len(rows):
            certified |= self._soft(probe, plain, plain.valid, rows, selected, full)
        if self.smoothing:
            smoothed = mildly_smoothed(plain, self.smoothing, self.votes, probe.generator)
            answers, costs = _cost(probe, smoothed, plain.valid)
            scores |= _prefixed("smoothed", costs)
            if len(rows):
                soft = self._soft(probe, smoothed, plain.valid, rows, selected, answers)
                certified |= _prefixed("smoothed", soft)
        if self.mus:
            mus = MuS(plain, self.mus, probe.generator)
            answers, costs = _cost(probe, mus, plain.valid)
            scores |= _prefixed("mus", costs)
            if len(rows):
                certified |= _prefixed("mus", self._hard(mus, rows, selected, answers))

        degenerate = torch.from_numpy(~usable)
        for column, values in certified.items():
            padded = torch.full((len(usable),), torch.nan)
            padded[usable] = values.float()
            degenerate |= padded.isnan() & column.startswith("rate_r")
            scores |= {
                f"{name}/{column}": part for name, part in zip(names, padded.split(len(probe)), strict=True)
            }
        parts = degenerate.split(len(probe))
        return scores | {f"{name}/degenerate": part for name, part in zip(names, parts, strict=True)}

    def _selections(
        self, probe: Probe, features: Features, mask: np.ndarray
    ) -> tuple[list[str], np.ndarray, np.ndarray]:
        """The explainers, their selections one batch after another, and which of those can be certified."""
        # Ties fall in a random order, so that no corner of the input is favoured.
        valid, shuffled = torch.from_numpy(mask), torch.zeros(mask.shape)
        for row, own in enumerate(mask):
            order = probe.generator(row, "order").permutation(own.sum())
            shuffled[row, own] = torch.from_numpy(order).float()
        importance = {e.name: features.pool(probe.attribution(e)).cpu() for e in self.active}
        if self.control:
            importance.setdefault(RANDOM, shuffled)
        values, count = torch.cat([*importance.values()]), len(importance)
        valid, shuffled = valid.repeat(count, 1), shuffled.repeat(count, 1)
        usable = overlap.usable(values, valid) & probe.finite.cpu().repeat(count)
        top = places(values, valid, shuffled) < overlap.top_count(self.top_fraction, valid)[:, None]
        return list(importance), top.numpy(), usable.numpy()

    def _soft(
        self,
        probe: Probe,
        classifier: Classifier,
        valid: np.ndarray,
        rows: np.ndarray,
        selected: np.ndarray,
        full: Tensor,
    ) -> dict[str, Tensor]:
        found = certify_rows(
            classifier, rows, selected, valid[rows], self.radii, self.guarantee, probe.generator
        )
        hard = torch.where(found.rate.isnan(), torch.nan, found.hard)
        tables = {"rate": found.rate, "hard": hard, "draws": found.samples, "exact": found.exact}
        return {
            **{
                f"{name}_r{r}": table[:, i]
                for name, table in tables.items()
                for i, r in enumerate(self.radii)
            },
            "sufficiency": _same(found.prediction, full[rows]),
            "masked_prediction": torch.where(found.prediction < 0, torch.nan, found.prediction),
        }

    def _hard(self, mus: MuS, rows: np.ndarray, selected: np.ndarray, full: Tensor) -> dict[str, Tensor]:
        prediction, radius = mus.certify(rows, selected)
        holds = {
            f"hard_r{r}": torch.where(radius.isnan(), torch.nan, (radius > r) | (r == 0)) for r in self.radii
        }
        return {**holds, "radius": radius, "sufficiency": _same(prediction, full[rows])}

    def summarise(self, summary: Summary) -> Iterable[Shape]:
        for split, rows in summary.rows.items():
            yield from means(split, rows, _range)

    def describe(self, summary: Summary) -> Iterable[Shape]:
        names = [explainer.name for explainer in self.active if explainer.name != RANDOM]
        yield from findings.describe(summary, names, RANDOM, self.radii)
        yield from stability_variants.describe(summary, names, self.radii, self.guarantee)


def _range(name: str) -> Range | None:
    if name.removeprefix("smoothed_").startswith(PER_SAMPLE):
        return None
    return (0, np.inf) if name == "mus_radius" else (0, 1)


def _prefixed(prefix: str, scores: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}_{name}": score for name, score in scores.items()}


def _same(classes: Tensor, others: Tensor) -> Tensor:
    return torch.where((classes < 0) | (others < 0), torch.nan, classes == others)


def _accuracy(probe: Probe, classes: Tensor) -> dict[str, Tensor]:
    return {} if probe.labels is None else {"accuracy": _same(classes, probe.labels.cpu())}


def _cost(probe: Probe, smoothed: Classifier, valid: np.ndarray) -> tuple[Tensor, dict[str, Tensor]]:
    """A smoothed model's predictions on the whole inputs, scored against the labels and the model's own."""
    classes = torch.from_numpy(classify(smoothed, np.arange(len(probe)), valid))
    return classes, {**_accuracy(probe, classes), "agreement": _same(classes, probe.predictions.cpu())}
