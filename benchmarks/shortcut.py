"""Does the audit find a planted shortcut, and only where the model uses it?

Trains one small CNN on CIFAR-10 with a class-coded mark in a corner and one without, then audits both on the
same marked test images:

    python benchmarks/shortcut.py --root DATA --out FOLDER
"""

import argparse
from itertools import pairwise, product
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms.functional import to_tensor

import lightning_xai as xai
from lightning_xai.data.sources import open_source
from lightning_xai.metrics.maps import CORNERS

COLOURS = torch.tensor([*product((0.0, 1.0), repeat=3), (1.0, 0.5, 0.0), (0.0, 0.5, 1.0)])
MARK = 3


def load(root, split, count):
    source = open_source(Path(root), "cifar10", split, download=True)
    return torch.stack([to_tensor(source(row)) for row in range(count)]), torch.tensor(source.labels[:count])


def marked(images, labels, corner):
    """A square in each class's colour, one pixel in from the corner."""
    rows, columns = (
        slice(1, 1 + MARK) if side in ("top", "left") else slice(-1 - MARK, -1) for side in corner.split()
    )
    images = images.clone()
    images[:, :, rows, columns] = COLOURS[labels, :, None, None]
    return images


def train(images, labels, epochs, seed=0):
    torch.manual_seed(seed)
    widths, side = (3, 16, 32, 32), images.shape[-1] // 8
    blocks = [
        nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(b), nn.ReLU())
        for a, b in pairwise(widths)
    ]
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(widths[-1] * side**2, len(COLOURS)))
    model.to(memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(epochs):
        for rows in torch.randperm(len(images)).split(64):
            optimiser.zero_grad()
            F.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimiser.step()
    return model.eval()


def audit(model, images, labels, corner):
    """The marked images are the clean split, and the same images without marks a paired shift."""
    data, plain = (
        DataLoader(TensorDataset(inputs, labels), batch_size=64)
        for inputs in (marked(images, labels, corner), images)
    )
    audits = [xai.AttributionStats(), xai.AttributionDrift(), xai.Calibration()]
    return xai.evaluate(model, data, audits, shifts={"unmarked": xai.Paired(plain)})


def corner_findings(report):
    return [f.text for section in report.sections for f in section.findings if " corner" in f.text]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--root", default="data")
    parser.add_argument("--out", type=Path, help="where to write each model's report page")
    parser.add_argument("--corner", choices=CORNERS, default="bottom right")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    (images, labels), test = load(args.root, "train", 5000), load(args.root, "test", 500)
    for name, inputs in {"marked": marked(images, labels, args.corner), "plain": images}.items():
        report = audit(train(inputs, labels, epochs=3, seed=args.seed), *test, args.corner)
        with_mark, without = (
            report.scalars()[f"calibration/{split}/accuracy"] for split in ("id", "unmarked")
        )
        print(f"Trained on {name} images: accuracy {with_mark:.1%} with the mark, {without:.1%} without.")
        print(*corner_findings(report) or ["No corner stands out."], sep="\n")
        if args.out:
            report.to_html(args.out / f"{name}.html")


if __name__ == "__main__":
    main()
