"""An image, a table and a text job, each through every audit, whose numbers a release recorded.

They use only public names, so `python released_jobs.py FILE` records them with any installed version. They
run in float64 on weights drawn by NumPy, so that neither the processor nor torch's version moves a rank.
"""

import json
import sys
import warnings

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_xai as xai


def _drawn(model, rng):
    for weight in model.double().parameters():
        weight.data = torch.from_numpy(rng.normal(0, 1.5 / np.sqrt(weight[0].numel() + 4), weight.shape))
    return model.eval()


def _loader(*tensors):
    return DataLoader(TensorDataset(*tensors), 16)


def _labels(logits):
    """The predictions, with every fourth one wrong."""
    return (logits.argmax(1) + (torch.arange(len(logits)) % 4 == 0)) % logits.shape[1]


def _audits(explainers, classifier=True):
    audits = [
        xai.AttributionDrift(explainers, max_samples=24),
        xai.SurrogateFidelity(),
        xai.SanityChecks(explainers, max_samples=8),
        xai.AttributionStats(explainers, max_samples=24),
        xai.Faithfulness(explainers, max_samples=6),
        xai.EarlyWarning(false_alarm_rate=0.1),
    ]
    stability = xai.SoftStability(explainers[:2], max_samples=3, mus=0.25, smoothing=0.75, votes=4)
    return audits + [xai.Calibration(), stability] * classifier


def image():
    rng = np.random.default_rng(0)
    body = [nn.Conv2d(3, 6, 3, padding=1), nn.Tanh(), nn.Conv2d(6, 8, 3, 2, 1), nn.ReLU()]
    model = _drawn(nn.Sequential(*body, nn.Flatten(), nn.Linear(288, 12), nn.Tanh(), nn.Linear(12, 3)), rng)
    clean, other = torch.from_numpy(rng.random((2, 60, 3, 12, 12)))
    shifts = {
        "noise": xai.Corruption("gaussian_noise", 5),
        "flip": xai.Transform(lambda x: x.flip(3)),
        "dark": xai.Novel(_loader(other**3)),
    }
    explainers = ["saliency", "grad_cam", xai.IntegratedGradients(steps=4)]
    return xai.evaluate(model, _loader(clean, _labels(model(clean))), _audits(explainers), shifts)


def table():
    rng = np.random.default_rng(1)
    model = _drawn(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)), rng)
    clean, other = torch.from_numpy(rng.normal(size=(2, 90, 8)))
    truth = model(clean).detach() + torch.from_numpy(rng.normal(0, 0.2, (90, 1)))
    shifts = {"half": xai.Transform(lambda x: x / 2), "far": xai.Unpaired(_loader(other + 1, truth))}
    audits = _audits(["saliency", "integrated_gradients", "kernel_shap"], classifier=False)
    return xai.evaluate(model, _loader(clean, truth), audits, shifts)


class _Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(30, 8), nn.Linear(8, 24), nn.Linear(8, 3)

    def forward(self, input_ids, attention_mask):
        tokens = self.embed(input_ids)
        mask = attention_mask.bool()[:, None, None]
        mixed = F.scaled_dot_product_attention(*self.mix(tokens)[:, None].chunk(3, -1), attn_mask=mask)
        return 8 * self.head(mixed[:, 0, 0].tanh())


def text():
    rng = np.random.default_rng(2)
    model = _drawn(_Encoder(), rng)
    mask = (torch.arange(12) < torch.from_numpy(rng.integers(7, 13, (60, 1)))).long()
    clean, other = torch.from_numpy(rng.integers(2, 30, (2, 60, 12))) * mask
    clean[:, 0] = other[:, 0] = 1
    labels, swapped = _labels(model(clean, mask)), torch.where(torch.arange(12) % 4 == 2, other, clean)

    def batches(ids):
        return [{"input_ids": ids, "attention_mask": mask, "labels": labels}]

    shifts = {"swapped": xai.Paired(batches(swapped)), "other": xai.Unpaired(batches(other))}
    return xai.evaluate(model, batches(clean), _audits(["saliency", "attention_rollout", "lime"]), shifts)


JOBS = {job.__name__: job for job in (image, table, text)}


def numbers(job):
    """Each key's value, interval and number of samples."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        report = JOBS[job]()
    return {f"{s.name}/{x.path}": [x.value, x.low, x.high, x.n] for s in report.sections for x in s.stats}


if __name__ == "__main__":
    rows = [f'"{job}/{key}": {json.dumps(stat)}' for job in JOBS for key, stat in numbers(job).items()]
    with open(sys.argv[1], "w") as file:
        file.write("{\n" + ",\n".join(rows) + "\n}\n")
