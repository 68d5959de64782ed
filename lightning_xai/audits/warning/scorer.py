"""Several views of a sample become one score, with a threshold set on clean data that was not fitted on."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_xai.audits.warning import novelty
from lightning_xai.audits.warning.novelty import Gaussian

Views = dict[str, Tensor]

SCORE = "score"
_INPUT = {"input": 1.0, "tone": 0.3}
_SHARED = {**_INPUT, "outputs": 1.0, "msp": 0.5, "energy": 1.0}
# The weight of each view's surprise in each score. The others are what `score` is to be compared with.
WEIGHTS = {
    SCORE: {**_SHARED, "inner_attributions": 0.5, "final_attributions": 1.0},
    "activations": {**_SHARED, "inner_activations": 0.5, "final_activations": 1.0},
    "input": _INPUT,
}
# These are scores as they stand.
PLAIN = ("msp", "energy")
GAUSSIAN = ("input", "tone", "inner_attributions", "inner_activations")
# The split test keeps this many whitened coordinates of each of these views, each within `REACH` of zero.
SKETCHED = {"input": 64, "tone": 12, "inner_attributions": 48}
REACH = 4.0


class Scored(NamedTuple):
    scores: dict[str, Tensor]  # Higher is less like clean data.
    sketch: Tensor  # A few numbers for each sample: all that the test of a whole split needs.


@dataclass(frozen=True)
class Scorer:
    """All its state is named tensors, which can be saved as they are."""

    state: dict[str, Tensor]

    @classmethod
    def fit(cls, fitted: Views, held_out: Views) -> "Scorer":
        """Scores are settled on `fitted` alone, so `held_out` scores as new clean samples do."""
        state: dict[str, Tensor] = {}
        for name, view in fitted.items():
            rows = view.double()
            if name in GAUSSIAN:
                gaussian = Gaussian.fit(rows)
                state |= {f"{name}.{field}": tensor for field, tensor in gaussian._asdict().items()}
                usual = gaussian.left_out(rows)
            elif name in PLAIN:
                usual = rows[:, 0]
            else:
                state[f"{name}.bank"] = rows
                usual = novelty.neighbour_distance(rows, rows, own=True)
            state[f"{name}.usual"] = usual.sort().values
        scores, sketch = cls(state).score(held_out)
        state |= {f"clean.{name}": values.sort().values for name, values in scores.items()}
        return cls(state | {"clean.sketch": sketch})

    def score(self, views: Views) -> Scored:
        surprises, sketch = {}, {}
        for name, view in views.items():
            rows = view.double()
            if name in GAUSSIAN:
                gaussian = Gaussian(*(self.state[f"{name}.{field}"] for field in Gaussian._fields))
                white, unusual = gaussian.whiten(rows)
                sketch[name] = white[:, : SKETCHED.get(name, 0)]
            elif name in PLAIN:
                unusual = rows[:, 0]
            else:
                unusual = novelty.neighbour_distance(rows, self.state[f"{name}.bank"])
            surprises[name] = novelty.surprise(unusual, self.state[f"{name}.usual"])
        scores = {name: views[name][:, 0].double() for name in PLAIN if name in views}
        for name, weights in WEIGHTS.items():
            terms = [weight * surprises[view] for view, weight in weights.items() if view in surprises]
            scores[name] = torch.stack(terms).sum(0)
        columns = [sketch[name] for name in SKETCHED if name in sketch]
        columns += [surprises[name][:, None] for name in WEIGHTS[SCORE] if name in surprises]
        # Bounded, so that a few wild samples do not drown a small shift of all the others.
        return Scored(scores, torch.cat(columns, 1).clamp(-REACH, REACH).half())

    @property
    def held_out(self) -> int:
        return len(self.state[f"clean.{SCORE}"])

    def p_values(self, scores: Tensor, name: str = SCORE) -> Tensor:
        """For each sample, about the share of clean samples that score as high."""
        clean = self.state[f"clean.{name}"]
        # A copy of a clean sample must tie with it, though another batch rounds it differently.
        return novelty.conformal(scores - 1e-4 * (1 + scores.abs().clamp(max=1e30)), clean)

    def shift_p_value(self, sketch: Tensor) -> float:
        """The chance that as many clean samples would lie as far from the held-out ones."""
        blocks = [
            min(most, self.state[f"{name}.axes"].shape[1])
            for name, most in SKETCHED.items()
            if f"{name}.axes" in self.state
        ]
        blocks.append(sketch.shape[1] - sum(blocks))
        return novelty.shift_p_value(sketch[: novelty.MAX_WINDOW], self.state["clean.sketch"], blocks)
