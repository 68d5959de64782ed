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


def one_pass(kinds, factor):
    audits, model = [kind(max_samples=factor * kind.default_samples) for kind in kinds], Small()
    loader, before = DataLoader(Generated(2000 * factor), 64), peak_megabytes()
    xai.evaluate(model, loader, audits, SHIFTS, progress=False)
    names = ", ".join(kind.prefix for kind in kinds)
    return f"{names} at {factor}x the samples: {before:.0f} MB before, peak {peak_megabytes():.0f} MB"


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
    three = [xai.AttributionDrift, xai.Calibration, xai.SoftStability]
    jobs = [(one_pass, three, factor) for factor in (1, 10)]
    # The surrogate's fit grows up to a fixed number of rows, which 10x reaches.
    jobs += [(one_pass, [xai.SurrogateFidelity], factor) for factor in (1, 10, 20)]
    for job in [*jobs, (validations, 50)]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(*job).result(), flush=True)
