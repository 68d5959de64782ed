"""The study's tables, as Markdown. Each cell is a mean over seeds with its 95% t-interval."""

import numpy as np
from meter import header, row
from scipy import stats

import lightning_xai as xai
from lightning_xai.metrics import intervals

CORRUPTIONS = ("gaussian_noise_3", "defocus_blur_3", "contrast_3")
EXPLAINERS = ("saliency", "integrated_gradients", "grad_cam", "attention_rollout")


def cell(values):
    found = intervals.mean(np.array(values, dtype=float))
    if found is None or found.low is None:
        return "" if found is None else f"{found.value:.3f}"
    return f"{found.value:.3f} ± {found.high - found.value:.3f}"


def mean_of(report, keys):
    scalars = report.scalars()
    return np.mean([scalars.get(key, np.nan) for key in keys])


def stable_and_faithful(report, explainer):
    """The rank correlation, within a corruption, of a twin's IoU with its insertion minus deletion."""
    rows = report.samples[report.samples.explainer == explainer]
    found = []
    for split in CORRUPTIONS if len(rows) else ():
        wide = rows[rows.split == split].pivot_table("value", "index", "stat")
        wide = wide[["iou", "insertion", "deletion"]].dropna()
        found.append(stats.spearmanr(wide.iou, wide.insertion - wide.deletion)[0])
    return np.mean(found) if found else np.nan


def gain(report, splits, explainer):
    def of(stat):
        return mean_of(report, [f"faithfulness/{split}/{explainer}/{stat}" for split in splits])

    return of("insertion") - of("deletion")


def tell(out, models, seeds):
    tests, ladders = (
        {model: [xai.Report.load(out / f"{model}-{seed}{end}") for seed in range(seeds)] for model in models}
        for end in ("", "-ladder")
    )

    def line(label, measure, reports=tests):
        first, second = ([measure(report) for report in reports[model]] for model in models)
        difference = ""
        if seeds > 1 and np.isfinite([first, second]).all():
            low, high = stats.ttest_ind(second, first, equal_var=False).confidence_interval()
            difference = f"{(low + high) / 2:+.3f} ± {(high - low) / 2:.3f}"
        row(label, cell(first), cell(second), difference)

    def keys(label, *names, reports=tests):
        line(label, lambda report: mean_of(report, names), reports)

    def table(title):
        header(title, *models, f"{models[1]} minus {models[0]}")

    table("Accuracy and ECE")
    keys("accuracy, clean", "calibration/id/accuracy")
    for split in CORRUPTIONS:
        keys(f"accuracy, {split}", f"calibration/{split}/accuracy")
    for split in ("id", "cifar100", "svhn"):
        keys(f"ECE, {split}", f"calibration/{split}/ece")
    table("Unpaired IoU")
    for name in EXPLAINERS[:3]:
        for split in ("id", "cifar100", "svhn"):
            keys(f"{name}, {split}", f"drift/{split}/{name}/unpaired_iou")
    table("Paired IoU")
    for name in EXPLAINERS:
        keys(f"{name}, three corruptions", *(f"drift/{split}/{name}/iou" for split in CORRUPTIONS))
    ladder = list(xai.corruption_ladder())
    keys("saliency, noise floor", "drift/severity_0/saliency/iou", reports=ladders)
    keys("saliency, 75 conditions", *(f"drift/{split}/saliency/iou" for split in ladder), reports=ladders)
    table("AUROC of drift for a wrong prediction")
    for name in EXPLAINERS:
        keys(f"{name}, three corruptions", *(f"drift/{split}/{name}/error_auroc" for split in CORRUPTIONS))
    keys(
        "saliency, 75 conditions",
        *(f"drift/{split}/saliency/error_auroc" for split in ladder),
        reports=ladders,
    )
    table("Insertion minus deletion")
    for name in EXPLAINERS:
        for label, splits in (("clean", ["id"]), ("corrupted", CORRUPTIONS)):
            line(f"{name}, {label}", lambda report, name=name, splits=splits: gain(report, splits, name))
    table("Rank correlation of IoU with insertion minus deletion")
    for name in EXPLAINERS:
        line(name, lambda report, name=name: stable_and_faithful(report, name))
