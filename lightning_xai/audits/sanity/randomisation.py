"""The weight-randomisation check of Adebayo et al.: an explanation of a model must depend on its weights."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lightning_xai.core.explainer import Explainer
from lightning_xai.core.model.modes import Swap
from lightning_xai.core.probe import Probe
from lightning_xai.core.seeding import derive, keeping_random_state, random_state, seed_globals
from lightning_xai.metrics import overlap

# All samples share one draw of weights, so an unlucky one would count many times. Maps that moved less than
# `DOUBTFUL` are therefore tried with another.
DRAWS = 3
DOUBTFUL = 0.1


def random_weights(model: nn.Module, *key: int) -> Callable[[Tensor], Tensor]:
    """Gives, for each of the model's matrices and kernels, normal noise of the same size."""
    drawn = {}
    for number, weight in enumerate(model.parameters()):
        if weight.ndim > 1 and weight.is_floating_point():
            rng = torch.Generator().manual_seed(derive(*key, "weights", number))
            noise = torch.randn(weight.shape, generator=rng).to(weight.device)
            drawn[id(weight)] = (noise * weight.detach().float().square().mean().sqrt()).to(weight.dtype)
    return lambda tensor: drawn.get(id(tensor), tensor)


def weight_change(probe: Probe, explainer: Explainer) -> Tensor:
    """How far each map moves when every weight is redrawn: 0 is not at all."""
    change = torch.full((len(probe),), torch.nan, dtype=torch.float64, device=probe.subject.device)
    rows = torch.arange(len(probe), device=change.device)
    for draw in range(DRAWS):
        change[rows] = change[rows].fmax(_change(probe, explainer, rows, draw))
        if not len(rows := rows[change[rows] < DOUBTFUL]):
            break
    return change


def _change(probe: Probe, explainer: Explainer, rows: Tensor, draw: int) -> Tensor:
    convert = probe.remember(("weights", draw), lambda: random_weights(probe.subject.model, probe.seed, draw))
    other, target, device = probe.take(rows), probe.target[rows], probe.subject.device
    other.subject = probe.subject.with_weights(convert)
    before = probe.attribution(explainer)[rows]
    with keeping_random_state(device):
        seed_globals(probe.seed, "randomisation", device=device)
        state = random_state(device)
        # The swap also reaches an explainer that calls the model by itself.
        with Swap(convert):
            after = other.attribution(explainer, target)
        if random_state(device) != state:
            # Its own noise would pass for a response to the weights, so both maps get the same noise.
            seed_globals(probe.seed, "randomisation", device=device)
            before = probe.take(rows).attribution(explainer, target)
    # A scripted model keeps its weights out of reach.
    reached = ~torch.isclose(other.outputs, probe.outputs[rows], rtol=1e-5, atol=0).flatten(1).all(1)
    return _distance(other, before, after).masked_fill(~reached, torch.nan)


def _distance(probe: Probe, before: Tensor, after: Tensor) -> Tensor:
    """1 less the rank correlation. A map that turns constant has moved; one that was constant cannot tell."""
    if probe.modality.grid:
        before, after = before.flatten(1).double(), after.flatten(1).double()
        valid = torch.ones_like(before, dtype=torch.bool)
    else:
        valid = probe.modality.valid(probe.inputs)
        before, after = (probe.modality.pool(one).double().masked_fill(~valid, 0) for one in (before, after))
    first, second = overlap.rank(before, valid, 1), overlap.rank(after, valid, 1)
    distance = 1 - overlap.compare(first, second)["spearman"].nan_to_num(0)
    if not probe.modality.grid:
        # A few columns keep their order by chance, or through their units, so their shares count too.
        before, after = (one / one.abs().sum(1, keepdim=True) for one in (before, after))
        distance = distance.fmax(((before - after).abs() / (before.abs() + after.abs())).nanmean(1))
    return distance.masked_fill(~first.usable, torch.nan)
