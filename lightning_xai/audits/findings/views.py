"""One sample and its maps, as the cells of an example."""

import base64
import io

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from lightning_xai.engine.probe import Probe
from lightning_xai.features.columns import Columns
from lightning_xai.features.tokens import Tokens
from lightning_xai.reporting.shapes import View

MAX_SIDE = 128
MAX_WORDS = 96
MAX_COLUMNS = 12


def _png(image: Tensor) -> str:
    """(C, H, W) in [0, 1]."""
    image = (image if len(image) == 3 else image.mean(0, keepdim=True)).float().nan_to_num()
    if (side := max(image.shape[1:])) > MAX_SIDE:
        size = [max(1, length * MAX_SIDE // side) for length in image.shape[1:]]
        image = F.interpolate(image[None], size, mode="area")[0]
    levels = (image.clamp(0, 1) * 255).round().byte().permute(1, 2, 0).squeeze(2).cpu().numpy()
    buffer = io.BytesIO()
    Image.fromarray(levels).save(buffer, "PNG", compress_level=1)
    return base64.b64encode(buffer.getvalue()).decode()


def _stretched(values: Tensor, share: float = 1.0) -> Tensor:
    """To [0, 1], with the top cut at a quantile: a few hot pixels would leave the rest black."""
    values = values.nan_to_num(0, 0, 0)
    low, high = values.min(), values.flatten().kthvalue(max(1, round(share * values.numel()))).values
    high = torch.where(high > low, high, values.max())
    return ((values - low) / (high - low)).nan_to_num().clamp(0, 1)


def picture(probe: Probe, row: int) -> str:
    def draw() -> str:
        values, known = probe.inputs.values[row : row + 1], probe.run.known_normalisation
        return _png(known.undo(values)[0] if known and known.explains(values) else _stretched(values[0]))

    return probe.remember(("picture", row), draw)


def sample_views(probe: Probe, row: int, maps: dict[str, Tensor], label: str) -> list[View]:
    """`maps` holds each explainer's `probe.magnitude`, by name."""
    features = probe.features
    if isinstance(features, Tokens):
        valid = features.valid(probe.inputs[row : row + 1])[0]
        words = features.decode(probe.inputs.values[row, valid].tolist()[:MAX_WORDS])
        return [
            View(f"{label}: {name}", words=words, weights=_weights(m[row, valid][:MAX_WORDS]), explainer=name)
            for name, m in maps.items()
        ]
    if isinstance(features, Columns):
        views = []
        for name, m in maps.items():
            top = m[row].nan_to_num().topk(min(MAX_COLUMNS, m.shape[1])).indices.sort().values
            columns = [features.names[column] for column in top.tolist()]
            views.append(
                View(f"{label}: {name}", columns=columns, weights=_weights(m[row, top]), explainer=name)
            )
        return views
    image = picture(probe, row)
    heats = [
        View(name, image, _png(_stretched(m[row], 0.99)[None]), explainer=name) for name, m in maps.items()
    ]
    return [View(label, image), *heats]


def _weights(values: Tensor) -> list[float]:
    return (
        [round(weight, 3) for weight in (values / values.max()).nan_to_num().tolist()] if len(values) else []
    )


def sample_facts(probe: Probe, row: int, classes: list[str]) -> dict[str, str | float]:
    facts: dict[str, str | float] = {}
    if not classes:
        facts["prediction"] = float(probe.outputs[row, 0])
        return facts if probe.labels is None else {"label": float(probe.labels[row, 0]), **facts}
    if probe.labels is not None and probe.labels[row] >= 0:
        facts["label"] = classes[int(probe.labels[row])]
    if probe.paired and probe.clean:
        facts["clean prediction"] = classes[int(probe.clean.predictions[row])]
    facts["prediction"] = classes[int(probe.predictions[row])]
    facts["confidence"] = float(probe.logits[row].softmax(0).max())
    return facts
