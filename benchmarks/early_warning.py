"""Early warning on both CIFAR-10 backbones: AUROC, alarms from 256 samples, and failures caught.

python benchmarks/early_warning.py --data DATA --weights WEIGHTS --rows report --device cuda

Every choice in the detector was made on the development rows. The report rows share none with them.
"""

import io
import time

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import subjects
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import lightning_xai as xai

# The image column of each test file, and the first of its report rows.
FILES = {"cifar10": ("img", 4000), "cifar100": ("img", 2000), "svhn": ("image", 800)}
NOVEL = ("svhn", "cifar100")
SCORES = {
    "": "Warning",
    "_activations": "No gradients",
    "_input": "Input alone",
    "_msp": "MSP",
    "_energy": "Energy",
}
PAPER_RATE, PAPER_IOU = 0.06, 0.15
LADDER = xai.corruption_ladder()
NAMES = list(dict.fromkeys(shift.name for shift in LADDER.values()))
GROUPS = {
    "SVHN": ["svhn"],
    "CIFAR-100": ["cifar100"],
    "Mean of the 75 conditions": list(LADDER),
    **{f"Severity {level}": [f"{name}_{level}" for name in NAMES] for level in range(1, 6)},
    **{f"`{name}`": [f"{name}_{level}" for level in range(1, 6)] for name in NAMES},
}


def read(args, name, count=None):
    column, border = FILES[name]
    table = pq.read_table(args.data / name / "test.parquet")
    table = table.slice(border) if args.rows == "report" else table.slice(0, border)
    rows = table.slice(0, count).to_pylist()
    images = np.stack([Image.open(io.BytesIO(row[column]["bytes"])).convert("RGB") for row in rows])
    pixels = torch.from_numpy(images).permute(0, 3, 1, 2).div(255).contiguous()
    return pixels, torch.tensor([row.get("label", 0) for row in rows])


def loader(case, pixels, labels):
    return DataLoader(TensorDataset(case.normalised(pixels), labels), batch_size=256)


def show(title, columns, rows):
    print(f"\n{title}\n")
    for row in (columns, ["---"] * len(columns), *rows):
        print("|", " | ".join(cell if isinstance(cell, str) else f"{cell:.3f}" for cell in row), "|")


def paper_rule(report):
    """For each split, the shares of failures and of all samples whose saliency IoU is under 0.15."""
    rows = report.samples.query("audit == 'drift' and stat in ('iou', 'unpaired_iou')").dropna(subset="value")
    fires, failed = rows.value < PAPER_IOU, rows.split.isin(NOVEL) | (rows.label != rows.prediction)
    return fires[failed].groupby(rows.split[failed]).mean(), fires.groupby(rows.split).mean()


def single_samples(report):
    values, (caught, fired) = pd.Series(report.scalars()), paper_rule(report)

    def mean(splits, stat):
        return values.reindex([f"warning/{split}/{stat}" for split in splits]).mean()

    def means(splits, stat):
        return [mean(splits, stat + score) for score in SCORES]

    def failures(label, splits):
        paper = "-" if splits == ["id"] else caught.reindex(splits).mean()
        return [
            label,
            *means(splits, "caught"),
            paper,
            "-" if splits[0] in NOVEL else mean(splits, "flagged_correct"),
        ]

    columns = ["Shift", *SCORES.values()]
    show("AUROC against clean images", columns, ([k, *means(v, "auroc")] for k, v in GROUPS.items()))
    columns += [f"IoU < {PAPER_IOU}", "Correct ones flagged"]
    groups = {"Clean": ["id"], **GROUPS}
    show(f"Failures caught at {PAPER_RATE:.0%} false alarms", columns, (failures(*g) for g in groups.items()))
    show("The same for each condition", columns, (failures(f"`{split}`", [split]) for split in LADDER))
    print(
        f"\nThe warning flags {values['warning/id/flagged']:.3f} of unseen clean images. The IoU rule "
        f"needs a clean twin; it fires on {fired['severity_0']:.3f} of twins with one grey level of noise. "
        "On SVHN and CIFAR-100 it is given an unrelated clean image, "
        f"and then fires on {fired['id']:.3f} of clean images too."
    )


def windows(case, detector, unseen, args):
    """Each window is a fresh draw from the images that the detector has never seen."""
    random = torch.Generator().manual_seed(0)

    def draw():
        return unseen[torch.randperm(len(unseen), generator=random)[: args.window]].to(args.device)

    def p_value(pixels):
        return detector(case.model, case.normalised(pixels)).p_value

    shifted = {name: p_value(xai.corrupt(draw(), name, 1)) for name in NAMES}
    clean = np.array([p_value(draw()) for _ in range(args.clean_windows)])
    show(
        f"Alarms from {args.window} images, drawn from {len(unseen):,} unseen ones",
        ["Rule", "Corruptions at severity 1", f"Share of {len(clean)} clean windows", "Missed"],
        (
            [
                f"{label}p <= {level:g}",
                f"{sum(p <= level for p in shifted.values())} of {len(shifted)}",
                (clean <= level).mean(),
                ", ".join(name for name, p in shifted.items() if p > level) or "none",
            ]
            for label, level in (("The default alarm, ", 0.01), ("", 0.05))
        ),
    )


def main():
    parser = subjects.parser(__doc__)
    parser.add_argument("--rows", choices=["development", "report"], default="development")
    parser.add_argument(
        "--samples", type=int, default=2400, help="of each split; a third of the clean are scored"
    )
    parser.add_argument("--window", type=int, default=256)
    parser.add_argument("--clean-windows", type=int, default=100)
    parser.add_argument("--models", nargs="+", choices=["resnet", "vit"], default=["resnet", "vit"])
    args = parser.parse_args()
    pixels, labels = read(args, "cifar10")
    if args.samples + args.window > len(pixels):
        parser.error(f"--samples and --window together must be at most {len(pixels):,}.")
    novel = {name: read(args, name, args.samples) for name in NOVEL}
    for name in args.models:
        start, case = time.perf_counter(), subjects.case(name, args, 1)
        warning = xai.EarlyWarning(PAPER_RATE, max_samples=args.samples)
        # The first third of the seeded order is the one that the warning reports on.
        drift = xai.AttributionDrift(["saliency"], max_samples=args.samples // 3)
        shifts = LADDER | {split: xai.Novel(loader(case, *data)) for split, data in novel.items()}
        clean = loader(case, pixels[: args.samples], labels[: args.samples])
        report = xai.evaluate(case.model, clean, [warning, drift], shifts, case.adapter, progress=False)
        sizes = ", ".join(f"{len(data[0]):,} of {split}" for split, data in novel.items())
        print(f"\n## {name}: {args.rows} rows; {args.samples:,} clean images, {sizes}")
        single_samples(report)
        windows(case, warning.detector, pixels[args.samples :], args)
        print(f"\n{time.perf_counter() - start:.0f} s on {args.device}", flush=True)


if __name__ == "__main__":
    main()
