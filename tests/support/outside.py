"""Tasks and a modality that the product does not have, each one class, as a user would write it."""

import torch
import torch.nn.functional as F
from torch import nn

import lightning_xai as xai


class Tags(xai.Task):
    """Several labels for each sample. The likeliest is explained, and the answer is its yes or no."""

    name = "tags"

    def read_labels(self, labels, split):
        return labels.float()

    def target(self, outputs):
        return outputs.argmax(1)

    def score(self, outputs, target):
        return outputs.gather(1, target[:, None])[:, 0]

    def predict(self, outputs, target):
        return (self.score(outputs, target) > 0).long()

    def truth(self, labels, target):
        return self.score(labels, target)

    def confidence(self, outputs):
        return outputs.amax(1).abs().sigmoid()


class Regions(xai.Task):
    """A logit for each cell of a grid. The target is a region, and the answer whether most of it is on."""

    name = "regions"
    axes = 2

    def read_labels(self, labels, split):
        return labels.float()

    def target(self, outputs):
        return outputs >= outputs.mean((1, 2), keepdim=True)

    def score(self, outputs, target):
        return (outputs * target).sum((1, 2)) / target.sum((1, 2))

    def predict(self, outputs, target):
        return (self.score(outputs, target) > 0).long()

    def truth(self, labels, target):
        return self.score(labels, target).round()

    def confidence(self, outputs):
        return self.score(outputs, self.target(outputs)).abs().sigmoid()


class Waves(xai.Modality):
    """(B, C, T) signals, whose features are segments of four steps."""

    name = "waves"
    unit = "steps"

    @property
    def grid(self):
        return self.shape[1:]

    def valid(self, inputs):
        return torch.ones(len(inputs), self.grid[0] // 4, dtype=torch.bool)

    def pool(self, attribution):
        return 4 * F.avg_pool1d(attribution.sum(1), 4)

    def spread(self, scores, inputs):
        return scores.repeat_interleave(4, 1)[:, None] / 4

    def mask(self, inputs, keep):
        return inputs.with_values(inputs.values * keep.repeat_interleave(4, 1)[:, None])

    def magnitude(self, attribution):
        return attribution.abs().sum(1)

    def draw(self, probe, row, maps, label):
        steps = [str(step) for step in range(self.grid[0])]
        return [
            xai.View(name, words=steps, weights=(m[row] / m[row].max()).tolist()) for name, m in maps.items()
        ]

    def default_shifts(self, note):
        return {"gain": xai.Transform(lambda x: 2 * x)}


TASK_ROWS = {
    Tags: lambda: (nn.Linear(8, 4), lambda n: torch.randint(2, (n, 4))),
    Regions: lambda: (
        nn.Sequential(nn.Linear(8, 6), nn.Unflatten(1, (2, 3))),
        lambda n: torch.randint(2, (n, 2, 3)),
    ),
}
MODALITY_ROWS = {
    Waves: lambda: (nn.Sequential(nn.Conv1d(2, 2, 5, 5), nn.Flatten()), lambda n: torch.randn(n, 2, 20))
}
