"""Peak memory of the default audits at ten times the usual sample counts, and over 50 validations.

Run `python benchmarks/memory.py`. Each measurement has a process of its own, since a peak never falls.
"""

import logging
import multiprocessing
import resource
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import lightning_xai as xai

SHIFTS = {"noise": xai.Corruption("gaussian_noise", 3)}


class Generated(Dataset):
    """Images that are made on demand, so that the data itself takes no memory."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.rand(3, 32, 32, generator=torch.Generator().manual_seed(index)), index % 10


class Small(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(512, 10))
        self.peaks = []

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, index):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self(batch[0])

    def on_validation_end(self):
        self.peaks.append(peak_megabytes())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def one_pass(factor):
    audits, model = xai.default_callbacks(), Small()
    for audit in audits:
        audit.adopt(max_samples=factor * audit.default_samples)
    count, before = max(audit.max_samples for audit in audits), peak_megabytes()
    xai.evaluate(model, DataLoader(Generated(count), 64), audits, SHIFTS, progress=False)
    return (
        f"{factor:>2}x the samples (up to {count:,}): {before:.0f} MB before, peak {peak_megabytes():.0f} MB"
    )


def validations(count):
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    model = Small()
    with tempfile.TemporaryDirectory() as folder:
        L.Trainer(
            callbacks=xai.default_callbacks(shifts=SHIFTS, max_samples=16),
            max_epochs=count,
            num_sanity_val_steps=0,
            accelerator="cpu",
            default_root_dir=folder,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(model, DataLoader(Generated(64), 64), DataLoader(Generated(64), 64))
    return "\n".join(
        f"after validation {n:>2}: peak {model.peaks[n - 1]:.0f} MB" for n in (1, 5, 10, 25, count)
    )


if __name__ == "__main__":
    for measure, size in [(one_pass, 1), (one_pass, 10), (validations, 50)]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(measure, size).result(), flush=True)
