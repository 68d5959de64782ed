"""The study's tables, as Markdown. A cell is a mean over seeds with its 95% t-interval.

The last column is the ViT's mean less the ResNet's, with Welch's interval.
"""

from functools import cache, partial

import numpy as np
from meter import header, row
from scipy import stats
from sklearn.metrics import roc_auc_score

import lightning_xai as xai
from lightning_xai.metrics import intervals

CORRUPTIONS = ("gaussian_noise_3", "defocus_blur_3", "contrast_3")
NOVEL = ("cifar100", "svhn")
LADDER = tuple(xai.corruption_ladder())
EXPLAINERS = ("saliency", "integrated_gradients", "grad_cam", "attention_rollout")
PAPER_THRESHOLD = 0.15


def cell(values):
    found = intervals.mean(np.array(values, dtype=float))
    if found is None or found.low is None:
        return "" if found is None else f"{found.value:.3f}"
    return f"{found.value:.3f} ± {found.high - found.value:.3f}"


def difference(first, second):
    if min(len(first), len(second)) < 2 or not np.isfinite([*first, *second]).all():
        return ""
    low, high = stats.ttest_ind(second, first, equal_var=False).confidence_interval()
    return f"{(low + high) / 2:+.3f} ± {(high - low) / 2:.3f}"


def mean_of(key, splits):
    """The mean of a key over splits, which go in its `{}`."""
    return lambda report: np.mean([report.scalars().get(key.format(split), np.nan) for split in splits])


@cache
def per_sample(report, explainer):
    """A row for each split and sample, with the explainer's scores and the model's own."""
    rows = report.samples[report.samples.explainer.isin([explainer, ""])]
    wide = rows.pivot_table("value", ["split", "index"], "stat", observed=True)
    predicted = rows.groupby(["split", "index"], observed=True).prediction.first()
    clean = predicted["id"].reindex(predicted.index, level="index")
    return wide.assign(held=predicted == clean)


def ladder_twins(report):
    return per_sample(report, "saliency").loc[list(LADDER)].dropna(subset=["iou", "accuracy"])


def error_auroc(score, report):
    """Over all the ladder's twins at once, as a detector that is not told the condition sees them."""
    twins = ladder_twins(report)
    return roc_auc_score(twins.accuracy == 0, -twins[score])


def under_threshold(correct, report):
    twins = ladder_twins(report)
    return (twins.iou[twins.accuracy == correct] < PAPER_THRESHOLD).mean()


def across_conditions(report):
    means = ladder_twins(report).groupby("split", observed=True).mean()
    return stats.spearmanr(means.iou, means.accuracy)[0]


def held_twins(report, explainer):
    """For each corruption, the twins that kept their prediction: only their maps all explain one class."""
    rows = per_sample(report, explainer)
    splits = CORRUPTIONS if "gain" in rows else ()
    return [rows[rows.held].loc[split, ["iou", "gain"]].dropna() for split in splits]


def iou_with_gain(explainer, report):
    found = [stats.spearmanr(twins.iou, twins.gain)[0] for twins in held_twins(report, explainer)]
    return np.mean(found) if found else np.nan


def performance():
    yield "accuracy, clean", mean_of("calibration/{}/accuracy", ["id"])
    for split in CORRUPTIONS:
        yield f"accuracy, {split}", mean_of("calibration/{}/accuracy", [split])
    for split in ("id", *NOVEL):
        yield f"ECE, {split}", mean_of("calibration/{}/ece", [split])


def unpaired():
    for name in EXPLAINERS[:3]:
        for split in (*NOVEL, "id"):
            yield f"{name}, {split}", mean_of(f"drift/{{}}/{name}/unpaired_iou", [split])
    yield "saliency Pearson, cifar100", mean_of("drift/{}/saliency/unpaired_pearson", ["cifar100"])
    yield "saliency Pearson, id", mean_of("drift/{}/saliency/unpaired_pearson", ["id"])


def paired():
    for name in EXPLAINERS:
        yield f"{name}, three corruptions", mean_of(f"drift/{{}}/{name}/iou", CORRUPTIONS)
    yield "saliency, contrast_3", mean_of("drift/{}/saliency/iou", ["contrast_3"])


def paired_ladder():
    yield "saliency, one grey level of noise", mean_of("drift/{}/saliency/iou", ["severity_0"])
    yield "saliency, 75 conditions", mean_of("drift/{}/saliency/iou", LADDER)
    yield "accuracy, 75 conditions", mean_of("calibration/{}/accuracy", LADDER)


def failure():
    for name in EXPLAINERS:
        yield f"AUROC of {name} drift", mean_of(f"drift/{{}}/{name}/error_auroc", CORRUPTIONS)
    for label, splits in {"corruptions": CORRUPTIONS, **{split: [split] for split in NOVEL}}.items():
        yield f"EarlyWarning catches, {label}", mean_of("warning/{}/caught", splits)
        yield f"confidence catches, {label}", mean_of("warning/{}/caught_msp", splits)
    yield "EarlyWarning's false alarms", mean_of("warning/{}/flagged", ["id"])


def failure_ladder():
    yield "AUROC of saliency drift", partial(error_auroc, "iou")
    yield "AUROC of low confidence", partial(error_auroc, "confidence")
    yield f"IoU < {PAPER_THRESHOLD}, among wrong twins", partial(under_threshold, 0)
    yield f"IoU < {PAPER_THRESHOLD}, among right twins", partial(under_threshold, 1)
    yield "rank correlation of a condition's IoU and accuracy", across_conditions


def faithfulness():
    for name in EXPLAINERS:
        for label, splits in (("clean", ["id"]), ("corrupted", CORRUPTIONS)):
            yield f"{name}, {label}", mean_of(f"faithfulness/{{}}/{name}/gain", splits)


def stable_and_faithful():
    for name in EXPLAINERS:
        yield name, partial(iou_with_gain, name)


def soft_stability():
    for name in (*EXPLAINERS, "random"):
        for stat in ("rate_r4", "sufficiency"):
            yield f"{name}, {stat}", mean_of(f"stability/{{}}/{name}/{stat}", ["id", *CORRUPTIONS])


# Each table's title, the suffix of the runs that it reads, and its rows.
TABLES = [
    ("Accuracy and ECE", "", performance),
    ("Unpaired IoU", "", unpaired),
    ("Paired IoU", "", paired),
    ("Paired IoU on the ladder", "-ladder", paired_ladder),
    ("Predicting a wrong answer", "", failure),
    ("Predicting a wrong answer on the ladder", "-ladder", failure_ladder),
    ("Faithfulness gain over a random order", "", faithfulness),
    ("Rank correlation of a twin's IoU and gain", "", stable_and_faithful),
    ("Soft stability, clean and corrupted", "", soft_stability),
]


def tell(folders):
    """`folders` holds, for each of the two models, the folders of its seeds."""
    load = cache(xai.Report.load)
    for title, suffix, measures in TABLES:
        header(title, *folders, "difference")
        for label, measure in measures():
            first, second = ([measure(load(f"{run}{suffix}")) for run in runs] for runs in folders.values())
            row(label, cell(first), cell(second), difference(first, second))
