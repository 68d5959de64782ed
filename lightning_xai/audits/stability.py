from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_xai import checks
from lightning_xai.audits import stability_report
from lightning_xai.audits.base import ExplainerAudit, count, need_classifier, stat
from lightning_xai.engine.certificates import certify_rows, check_radii
from lightning_xai.engine.masking import Masked, check_maskable
from lightning_xai.engine.probe import Probe
from lightning_xai.engine.rows import public
from lightning_xai.engine.run import Run
from lightning_xai.engine.summary import Summary
from lightning_xai.explainers.base import Explainer
from lightning_xai.features.base import Features
from lightning_xai.features.patches import Patches
from lightning_xai.metrics import intervals, overlap, plans
from lightning_xai.reporting.shapes import Shape

RANDOM = "random"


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
    """

    prefix = "stability"
    title = "Soft stability"
    guide = (
        "Show the model only the features that an explanation selects. Does its prediction hold when a few more are "
        "revealed?"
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
        **common: Any,
    ) -> None:
        super().__init__(explainers, **common)
        plans.check_guarantee(epsilon, delta)
        self.radii, self.epsilon, self.delta = tuple(sorted(set(check_radii(radii)))), epsilon, delta
        self.top_fraction = checks.between("top_fraction", top_fraction, 0.001, 1)
        self.patch_size = None if patch_size is None else checks.whole("patch_size", patch_size, 1, 4096)
        self.control = control

    @property
    def headline(self) -> Mapping[str, str]:
        rates = {
            f"rate_r{r}": f"How often the prediction survives adding up to {r} features; read it against random."
            for r in self.radii
        }
        return {
            **rates,
            "sufficiency": "How often the selected features alone give the full input's prediction.",
        }

    def settings(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("epsilon", "delta", "top_fraction", "patch_size")}
        return {**super().settings(), "radii": list(self.radii), **own}

    def prepare(self, run: Run) -> None:
        need_classifier(run, "Soft stability")
        super().prepare(run)
        check_maskable(run.subject, run.features)
        if not run.sample.is_text and self._features(run.features).valid(run.sample[:1]).shape[1] < 2:
            raise checks.NotApplicable(
                "Soft stability needs at least two features. For images, lower `patch_size`."
            )

    def _features(self, default: Features) -> Features:
        if not isinstance(default, Patches) or self.patch_size is None:
            return default
        return Patches((default.channels, default.height, default.width), self.patch_size)

    def observe(self, probe: Probe) -> Mapping[str, Tensor]:
        features = self._features(probe.features)
        valid = features.valid(probe.inputs)
        # Ties fall in a random order, so that no corner of the input is favoured.
        shuffled = torch.zeros(valid.shape)
        for row, mask in enumerate(valid.cpu()):
            shuffled[row, mask] = torch.from_numpy(
                probe.generator(row, "order").permutation(int(mask.sum()))
            ).float()
        shuffled = shuffled.to(valid.device)
        importance = {
            explainer.name: features.pool(probe.attribution(explainer)) for explainer in self.active
        }
        if self.control:
            importance.setdefault(RANDOM, shuffled)

        # Every explainer's selections go through the model together.
        values, valid, shuffled = (
            torch.cat([*importance.values()]),
            *(t.repeat(len(importance), 1) for t in (valid, shuffled)),
        )
        usable = (overlap.usable(values, valid) & probe.finite.repeat(len(importance))).cpu()
        rates = torch.full((len(values), len(self.radii)), torch.nan)
        sufficient = torch.full((len(values),), torch.nan)
        if usable.any():
            rows = torch.arange(len(values))[usable] % len(probe)
            rates[usable], _, _, predictions = certify_rows(
                Masked(probe.subject, features, probe.inputs).predictions,
                rows.tolist(),
                select(values, valid, shuffled, self.top_fraction)[usable],
                valid[usable],
                self.radii,
                plans.sequential_plan(self.epsilon, self.delta),
                lambda row, radius: probe.generator(row, "certify", radius),
            )
            sufficient[usable] = torch.where(
                predictions < 0, torch.nan, predictions == probe.predictions.cpu()[rows]
            )
        scores = {}
        for name, rate, enough in zip(
            importance, rates.split(len(probe)), sufficient.split(len(probe)), strict=True
        ):
            scores |= {f"{name}/rate_r{radius}": rate[:, i] for i, radius in enumerate(self.radii)}
            scores |= {f"{name}/sufficiency": enough, f"{name}/degenerate": rate.isnan().any(1)}
        return scores

    def summarise(self, summary: Summary) -> Iterable[Shape]:
        for split, rows in summary.rows.items():
            for column in public(rows):
                if column.endswith("/degenerate"):
                    yield from count(split, column, rows[column] != 0)
                else:
                    yield from stat(split, column, intervals.share(rows[column]))

    def describe(self, summary: Summary) -> Iterable[Shape]:
        names = [explainer.name for explainer in self.active if explainer.name != RANDOM]
        return stability_report.describe(summary, names, RANDOM, self.radii)


def select(values: Tensor, valid: Tensor, tie_order: Tensor, fraction: float) -> Tensor:
    """The top share of each row's valid features."""
    shuffle = tie_order.argsort(1)
    order = shuffle.gather(
        1,
        values.masked_fill(~valid, -torch.inf)
        .gather(1, shuffle)
        .argsort(dim=1, descending=True, stable=True),
    )
    return order.argsort(1) < overlap.top_count(fraction, valid)[:, None]
