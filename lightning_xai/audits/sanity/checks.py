"""What each method promises, measured on the explainer's own maps. NaN means that a sample cannot tell."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_xai.audits.sanity.randomisation import weight_change
from lightning_xai.core.checks import NotApplicable
from lightning_xai.core.explainer import Explainer
from lightning_xai.core.inputs import Inputs
from lightning_xai.core.probe import Probe
from lightning_xai.core.trace import Trace
from lightning_xai.explainers.attention import Attention
from lightning_xai.explainers.grad_cam import GradCAM
from lightning_xai.explainers.integrated_gradients import IntegratedGradients
from lightning_xai.explainers.rollout import AttentionRollout
from lightning_xai.explainers.saliency import Gradient, Saliency
from lightning_xai.metrics import overlap

# Relative to the input's length. Long steps cross kinks and short ones drown in rounding.
STEP_LENGTHS = (1e-2, 1e-3, 1e-4, 1e-5)
HOT_SHARE = 0.25
RANDOM_REGIONS = 4
# A contrast below this share of a map's level is too near to rounding to judge errors by.
FAINTEST = 1e-3


@dataclass(frozen=True)
class Check:
    """A sample passes where `measure` is at least `least`."""

    name: str
    method: type[Explainer]
    measure: Callable[[Probe, Any], Tensor]
    least: float
    fault: str
    # Whether a sound explainer may miss it on a model that has learnt nothing.
    needs_training: bool = False
    # The share of samples on which a sound explainer may miss it.
    tolerated: float = 0.25
    # Whether the built-in class meets it by definition.
    subclasses_only: bool = False

    def applies(self, explainer: Explainer) -> bool:
        return isinstance(explainer, self.method) and not (
            self.subclasses_only and type(explainer) is self.method
        )


def _score(probe: Probe, inputs: Inputs) -> Tensor:
    """The target's score, in full precision whatever the run's."""
    with probe.subject.without_tf32():
        outputs = probe.subject.outputs(inputs, exact=True)
    return probe.task.score(outputs, probe.target)


def _length(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1).double().norm(dim=1)


def varies(probe: Probe, explainer: Explainer) -> Tensor:
    """1 where the map is finite and not constant."""
    flat = probe.modality.magnitude(probe.attribution(explainer)).flatten(1)
    valid = probe.counted(flat)
    signed = flat if probe.modality.grid else probe.modality.pool(probe.attribution(explainer))
    usable = overlap.usable(flat, valid) | overlap.usable(signed, valid)
    return torch.where(valid.sum(1) > 1, usable.float(), torch.nan)


def step_rise(probe: Probe, explainer: Saliency) -> Tensor:
    """The score's rise for a small step along the map, given the gradient's signs, over the steepest rise."""
    gradient, own = probe.attribution(Gradient()), probe.attribution(explainer)
    direction = (own if own.ndim == gradient.ndim else own[..., None]).double() * gradient.sign()
    leaf, shape = probe.subject.leaf(probe.inputs), (-1, *[1] * (gradient.ndim - 1))
    direction = (direction / _length(direction).view(shape)).nan_to_num(0, 0, 0)
    rises = []
    for relative in STEP_LENGTHS:
        length = relative * _length(leaf).where(_length(leaf) > 0, 1)
        step = (direction * length.view(shape)).to(leaf)
        ahead, behind = (
            _score(probe, probe.modality.with_leaf(probe.inputs, leaf + s)) for s in (step, -step)
        )
        rises.append((ahead - behind) / (2 * length * _length(gradient)))
    tried = torch.stack(rises, 1)
    nearest = (tried - 1).abs().nan_to_num(torch.inf).argmin(1, keepdim=True)
    return tried.gather(1, nearest)[:, 0].masked_fill(_length(gradient) == 0, torch.nan)


def completeness(probe: Probe, explainer: IntegratedGradients) -> Tensor:
    """1 less the relative gap between the attributions' sum and the score's change from the baseline."""
    own = probe.attribution(explainer).reshape(len(probe), -1).double()
    start = probe.modality.with_leaf(probe.inputs, explainer.start(probe))
    change = _score(probe, probe.inputs) - _score(probe, start)
    # Where large attributions cancel, the change is too small to measure their error by.
    return 1 - (own.sum(1) - change).abs() / torch.maximum(change.abs(), _length(own))


def masking_cost(probe: Probe, explainer: GradCAM) -> Tensor:
    """How much more the score falls without the hottest quarter than without that region moved at random."""
    heat = probe.attribution(explainer).sum(1)
    flat = heat.flatten(1)
    ranked = overlap.rank(flat, torch.ones_like(flat, dtype=torch.bool), HOT_SHARE)
    hot, values = ranked.top.view_as(heat), probe.inputs.values

    def without(region: Tensor) -> Tensor:
        masked = torch.where(region[:, None], probe.modality.baseline(values), values)
        return _score(probe, probe.inputs.with_values(masked))

    def moved(draw: int) -> Tensor:
        shifts = (probe.generator(row, "region", draw).integers(heat.shape[1:]) for row in range(len(probe)))
        return torch.stack([one.roll(by.tolist(), (0, 1)) for one, by in zip(hot, shifts, strict=True)])

    elsewhere = torch.stack([without(moved(draw)) for draw in range(RANDOM_REGIONS)]).mean(0)
    return (elsewhere - without(hot)).masked_fill(~ranked.usable, torch.nan)


def follows_layer(probe: Probe, explainer: GradCAM) -> Tensor:
    """The correlation with plain Grad-CAM on the same layer. Other weightings of its channels stay close."""
    own, plain = (probe.attribution(one).sum(1).flatten(1) for one in (explainer, GradCAM(explainer.layer)))
    valid = torch.ones_like(own, dtype=torch.bool)
    return overlap.compare(overlap.rank(own, valid, 1), overlap.rank(plain, valid, 1))["pearson"]


def _replayed(probe: Probe) -> tuple[Tensor, ...]:
    """Runs the model on its captured attention. Gives the row sums' error, the outputs and the roll-out."""

    def replay(inputs: Inputs) -> tuple[Tensor, ...]:
        with probe.subject.without_tf32(), Attention(unfused=True) as attention:
            outputs = probe.subject.call(inputs, exact=True, plain=True)
        sums = torch.cat([weights.sum(2) for weights in attention.maps], 1)
        trace = Trace(probe.subject, inputs, torch.empty(0), {}, {Attention: attention})
        # A padded query may attend to nothing.
        return ((sums - 1).abs() * (sums != 0)).amax(1), outputs, AttentionRollout().read(trace)

    def compute() -> tuple[Tensor, ...]:
        parts = [replay(probe.inputs[rows]) for rows in probe.subject.chunks(len(probe))]
        return tuple(torch.cat(part) for part in zip(*parts, strict=True))

    return probe.remember("replayed", compute)


def row_sums(probe: Probe, explainer: AttentionRollout) -> Tensor:
    return 1 - _replayed(probe)[0]


def replay(probe: Probe, explainer: AttentionRollout) -> Tensor:
    with probe.subject.without_tf32():
        expected = probe.task.filled(probe.subject.outputs(probe.inputs, exact=True))
    return 1 - _length(probe.task.filled(_replayed(probe)[1]) - expected) / _length(expected)


def follows_attention(probe: Probe, explainer: AttentionRollout) -> Tensor:
    """1 less the map's error, relative to the roll-out's contrast, which may be faint."""
    own, expected = map(probe.modality.pool, (probe.attribution(explainer), _replayed(probe)[2]))
    contrast = _length(expected - expected.mean(1, keepdim=True))
    return 1 - _length(own - expected) / contrast.maximum(FAINTEST * _length(expected))


# fmt: off
CHECKS = (
    Check("varies", Explainer, varies, 1, "its map is constant or not finite", needs_training=True),
    Check("step", Saliency, step_rise, 0.8,
          "a step along its map does not raise the output as a gradient's would"),
    Check("completeness", IntegratedGradients, completeness, 0.85,
          "its attributions do not sum to the output's change from the baseline", needs_training=True),
    # On a transformer, sound Grad-CAM wins by little, so only doing worse than chance is a failure.
    Check("masking", GradCAM, masking_cost, 0,
          "masking its hottest region costs less than masking a random one",
          needs_training=True, tolerated=0.5),
    Check("layer", GradCAM, follows_layer, 0.5, "its map does not follow its layer", subclasses_only=True),
    Check("row_sums", AttentionRollout, row_sums, 0.999,
          "the rows of the captured attention do not sum to 1"),
    Check("replay", AttentionRollout, replay, 0.99,
          "the captured attention does not give the model's output"),
    Check("rollout", AttentionRollout, follows_attention, 0.95,
          "its map is not the roll-out of the attention"),
    Check("randomisation", Explainer, weight_change, 0.1,
          "its map stays the same when the weights are random"),
)
# fmt: on


def stock(probe: Probe, explainer: Explainer) -> Explainer | None:
    """The built-in method that this explainer is a kind of, at its default accuracy; for others, saliency."""
    if isinstance(explainer, GradCAM):
        return GradCAM(explainer.layer)
    if isinstance(explainer, IntegratedGradients):
        return IntegratedGradients(baseline=explainer.baseline)
    if isinstance(explainer, AttentionRollout):
        return AttentionRollout()
    with suppress(NotApplicable):
        probe.subject.need_gradients()
        return Saliency()
    return None
