"""Hand-built reports that hold every shape, under names that are hard to keep as text."""

import base64
import io

import numpy as np
import pandas as pd
from PIL import Image

from lightning_xai.core.shapes import Curve, Example, Failed, Finding, Grid, Section, Series, Stat, View
from lightning_xai.reporting.report import SAMPLE_COLUMNS, Report

MARKUP = "<b>=1+1"
ESCAPE = "../../x"
MATHS = "_$\\frac{$ 猫"
SPLITS = ["id", "noise", MARKUP, ESCAPE]
CLASSES = ["cat", "=1+1", MARKUP, "007"]


def png(pixels):
    content = io.BytesIO()
    Image.fromarray(np.asarray(pixels, dtype=np.uint8)).save(content, "png")
    return base64.b64encode(content.getvalue()).decode()


def views(kind):
    if kind == "text":
        return [View("clean", words=["a", MARKUP, "film"], weights=[0.0, 1.0, 0.4], explainer="broken")]
    if kind == "table":
        return [View("clean", columns=["age", MARKUP], weights=[0.2, 1.0], explainer="broken")]
    ramp = np.linspace(0, 255, 64).reshape(8, 8)
    image = png(np.stack([ramp, ramp.T, 255 - ramp], -1))
    return [View("clean", image), View("map", image, png(ramp), explainer="broken")]


def make_report(
    kind="image", *, model="Net", seed=0, shift=0.0, failed=True, predictions=(0, 0, 1, 2), **settings
):
    """Scores are `shift` plus a tenth for each place of the split."""
    section = Section(
        "overlap",
        "Overlap of maps",
        "Do the maps stay put?",
        {"iou": "Higher is steadier."},
        {"top": 0.2, "seed": seed, **settings},
        epoch=2,
    )
    rows, history = [], []
    for place, split in enumerate(SPLITS):
        for explainer in ("saliency", "broken"):
            value = shift + 0.1 * (place + 1)
            section.add(Stat(split, explainer, "iou", value, value - 0.02, value + 0.02, len(predictions)))
            section.add(Stat(split, explainer, "degenerate", 0.0, n=len(predictions)))
            for index, prediction in enumerate(predictions):
                rows.append(("overlap", split, index, index % 4, prediction, explainer, "iou", value))
            for epoch in range(3):
                point = {"audit": "overlap", "split": split, "explainer": explainer, "stat": "iou"}
                history.append({"epoch": epoch, "step": 10 * epoch, **point, "value": value * epoch / 2})
                history[-1] |= {"low": None, "high": None}
        for group in ("gallery", "worst"):
            facts = {"prediction": MARKUP, "iou": 0.25, "broken iou": 0.5}
            section.add(Example(group, split, place, 0.5, views(kind), facts, ["border"]))
    section.add(Stat("fog_3", "saliency", "iou", 0.987, 0.98, 0.99, 4, logged=False))

    lines = [
        Series(MATHS, [1.0, 2.0, 4.0], [0.9, 0.8, 0.6], [0.85, 0.7, None], [0.95, 0.9, None]),
        Series("broken", [1.0, 2.0, 4.0], [0.7, 0.6, 0.5], explainer="broken"),
        Series("random", [1.0, 2.0, 4.0], [0.5, 0.4, 0.3], control=True),
    ]
    section.add(
        Curve("lines", f"Rate {MATHS}", "Higher is better.", MATHS, "rate", lines, "id", "", {"chance": 0.1})
    )
    dots = [Series("saliency", [*SPLITS, MATHS], [0.1, 0.2, 0.3, 0.4, 0.5], [0.05] * 5, [0.6] * 5)]
    section.add(Curve(ESCAPE, "Dots", "A dot for each split.", "split", "iou", dots))
    cells = [[0.9, 0.7], [0.4, None]]
    section.add(
        Grid("ladder", "Ladder", "Darker is higher.", cells, ["fog", MATHS], ["1", "2"], "broken", "broken")
    )
    section.add(Grid("mean", "Mean map", "Where maps sit.", [[0.0, 1.0], [2.0, 3.0]]))
    section.add(Finding("ok", "Maps hold on noise."))
    section.add(Finding("warning", f"Maps move on {MARKUP}."))
    if failed:
        section.add(Failed("broken", "Its maps ignore the weights."))
    about = {"model": model, "parameters": 1234, "hyperparameters": {"lr": 0.1}, "task": "classification"}
    about |= {"classes": CLASSES, "stage": "val", "epoch": 2, "step": 20, "train_seed": seed}
    return Report(
        [section], pd.DataFrame(rows, columns=SAMPLE_COLUMNS), about, ["Left out: nothing."], history
    )
