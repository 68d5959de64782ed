import torch
from torch import Tensor

from lightning_xai.core.explainer import Explainer
from lightning_xai.core.probe import Probe


class RandomAttribution(Explainer):
    """An independent uniform score for each patch, column or token: what any explainer should beat."""

    spatial = True

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name or "random")

    def attribute(self, probe: Probe, target: Tensor) -> Tensor:
        valid = probe.modality.valid(probe.inputs).cpu()
        scores = torch.zeros(valid.shape, dtype=torch.float64)
        for row, features in enumerate(valid):
            # Keyed by the split too: a twin that shared its sample's scores would show no drift.
            rng = probe.generator(row, "random", probe.split)
            scores[row, features] = torch.from_numpy(rng.random(int(features.sum())))
        return probe.modality.spread(scores.float().to(target.device), probe.inputs)
