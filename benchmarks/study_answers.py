"""The study's tables, as Markdown. A cell is a mean over seeds with its 95% t-interval.

The last column is the ViT's mean less the ResNet's, with Welch's interval.
"""

from functools import cache, partial

import numpy as np
from meter import header, row
from scipy import stats

import lightning_xai as xai
from lightning_xai.metrics import intervals

CORRUPTIONS = ("gaussian_noise_3", "defocus_blur_3", "contrast_3")
NOVEL = ("cifar100", "svhn")
LADDER = tuple(xai.corruption_ladder())
EXPLAINERS = ("saliency", "integrated_gradients", "grad_cam", "attention_rollout")
PAPER_THRESHOLD = 0.15


def is_verdict(values):
    return all(isinstance(value, bool) for value in values)


def cell(values):
    if is_verdict(values):
        return f"{sum(values)} of {len(values)}"
    found = intervals.mean(np.array(values, dtype=float))
    if found is None:
        return ""
    spread = "" if found.low is None else f" ± {found.high - found.value:.3f}"
    return f"{found.value:.3f}{spread}" + f" ({found.n} of {len(values)} seeds)" * (found.n < len(values))


def difference(first, second):
    first, second = ([value for value in values if not np.isnan(value)] for values in (first, second))
    if is_verdict(first) or min(len(first), len(second)) < 2 or not np.var(first) + np.var(second) > 0:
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
    rows = rows[(rows.stat != "degenerate") | (rows.audit == "drift")]
    wide = rows.pivot_table("value", ["split", "index"], "stat", observed=True)
    predicted = rows.groupby(["split", "index"], observed=True).prediction.first()
    clean = predicted["id"].reindex(predicted.index, level="index")
    was_right = wide.accuracy["id"].reindex(wide.index, level="index") == 1
    return wide.assign(held=predicted == clean, was_right=was_right)


def ladder_twins(report):
    return per_sample(report, "saliency").loc[list(LADDER)].dropna(subset=["iou", "accuracy"])


def error_auroc(explainer, score, splits, caused, report):
    """How well a low score marks a wrong twin, over all the splits at once.

    `caused` keeps the images that were right when clean, whose errors are the shift's doing.
    A constant map counts as no overlap, so that every score is judged on the same twins.
    """
    rows = per_sample(report, explainer)
    if "iou" not in rows:
        return np.nan
    twins = rows.loc[list(splits)].dropna(subset="degenerate").fillna({"iou": 0})
    twins = twins[twins.was_right] if caused else twins
    found = intervals.auroc(*(-twins[score][twins.accuracy == right].to_numpy() for right in (1, 0)))
    return found.value if found else np.nan


def beyond_control(explainer, report):
    """Paired IoU from 0, for that of unrelated clean images, to 1: smooth maps overlap more anyway."""
    control = mean_of(f"drift/{{}}/{explainer}/unpaired_iou", ["id"])(report)
    return (mean_of(f"drift/{{}}/{explainer}/iou", CORRUPTIONS)(report) - control) / (1 - control)


def wiped_out(explainer, report):
    rows = per_sample(report, explainer)
    return rows.loc[list(CORRUPTIONS)].degenerate.mean() if "degenerate" in rows else np.nan


def lost_gain(explainer, report):
    key = f"faithfulness/{{}}/{explainer}/gain"
    return mean_of(key, ["id"])(report) - mean_of(key, CORRUPTIONS)(report)


def under_threshold(correct, report):
    twins = ladder_twins(report)
    return (twins.iou[twins.accuracy == correct] < PAPER_THRESHOLD).mean()


def across_conditions(report):
    means = ladder_twins(report).groupby("split", observed=True).mean()
    return stats.spearmanr(means.iou, means.accuracy)[0]


def held_twins(report, explainer, score):
    """For each corruption, the twins that kept their prediction: only their maps all explain one class."""
    rows = per_sample(report, explainer)
    splits = CORRUPTIONS if "gain" in rows else ()
    return [rows.loc[split].query("held")[[score, "gain"]].dropna() for split in splits]


def with_gain(explainer, score, report):
    found = [stats.spearmanr(twins[score], twins.gain)[0] for twins in held_twins(report, explainer, score)]
    return np.mean(found) if found else np.nan


def performance():
    yield "accuracy, clean", mean_of("calibration/{}/accuracy", ["id"])
    for split in CORRUPTIONS:
        yield f"accuracy, {split}", mean_of("calibration/{}/accuracy", [split])
    for split in ("id", *NOVEL):
        yield f"ECE, {split}", mean_of("calibration/{}/ece", [split])


def unpaired():
    for name in EXPLAINERS:
        for split in (*NOVEL, "id"):
            yield f"{name}, {split}", mean_of(f"drift/{{}}/{name}/unpaired_iou", [split])
    yield "saliency Pearson, cifar100", mean_of("drift/{}/saliency/unpaired_pearson", ["cifar100"])
    yield "saliency Pearson, id", mean_of("drift/{}/saliency/unpaired_pearson", ["id"])


def paired():
    for name in EXPLAINERS:
        yield f"{name}, three corruptions", mean_of(f"drift/{{}}/{name}/iou", CORRUPTIONS)
        yield f"{name}, beyond the control", partial(beyond_control, name)
        yield f"{name}, share of pairs with a constant map", partial(wiped_out, name)
    yield "saliency Spearman, three corruptions", mean_of("drift/{}/saliency/spearman", CORRUPTIONS)
    yield "saliency, contrast_3", mean_of("drift/{}/saliency/iou", ["contrast_3"])


def paired_ladder():
    yield "saliency, one grey level of noise", mean_of("drift/{}/saliency/iou", ["severity_0"])
    yield "saliency, 75 conditions", mean_of("drift/{}/saliency/iou", LADDER)
    yield "accuracy, 75 conditions", mean_of("calibration/{}/accuracy", LADDER)


def aurocs(explainers, splits):
    for caused, errors in enumerate(["any error", "new errors"]):
        for name in explainers:
            yield f"AUROC of {name} drift, {errors}", partial(error_auroc, name, "iou", splits, caused)
        yield (
            f"AUROC of low confidence, {errors}",
            partial(error_auroc, "saliency", "confidence", splits, caused),
        )


def failure():
    yield from aurocs(EXPLAINERS, CORRUPTIONS)
    for label, splits in {"corruptions": CORRUPTIONS, **{split: [split] for split in NOVEL}}.items():
        yield f"EarlyWarning catches, {label}", mean_of("warning/{}/caught", splits)
        yield f"confidence catches, {label}", mean_of("warning/{}/caught_msp", splits)
    yield "EarlyWarning's false alarms", mean_of("warning/{}/flagged", ["id"])


def failure_ladder():
    yield from aurocs(["saliency"], LADDER)
    yield "AUROC of saliency drift within one condition", mean_of("drift/{}/saliency/error_auroc", LADDER)
    yield f"IoU < {PAPER_THRESHOLD}, among wrong twins", partial(under_threshold, 0)
    yield f"IoU < {PAPER_THRESHOLD}, among right twins", partial(under_threshold, 1)
    yield "rank correlation of a condition's IoU and accuracy", across_conditions


def faithfulness():
    for name in EXPLAINERS:
        for label, splits in (("clean", ["id"]), ("corrupted", CORRUPTIONS)):
            yield f"{name}, {label}", mean_of(f"faithfulness/{{}}/{name}/gain", splits)
        yield f"{name}, lost", partial(lost_gain, name)


def stable_and_faithful():
    for name in EXPLAINERS:
        yield f"{name}, IoU", partial(with_gain, name, "iou")
    for name in EXPLAINERS:
        yield f"{name}, stability rate", partial(with_gain, name, "rate_r4")


def passed(explainer, report):
    found = report.scalars().get(f"sanity/id/{explainer}/passed")
    return np.nan if found is None else bool(found)


def sanity():
    for name in EXPLAINERS:
        yield name, partial(passed, name)


def soft_stability():
    for name in (*EXPLAINERS, "random"):
        for stat in ("rate_r4", "sufficiency"):
            yield f"{name}, {stat}", mean_of(f"stability/{{}}/{name}/{stat}", ["id", *CORRUPTIONS])


# Each table's title, the suffix of the runs that it reads, and its rows.
TABLES = [
    ("Accuracy and ECE", "", performance),
    ("Seeds that pass the sanity checks", "", sanity),
    ("Unpaired IoU", "", unpaired),
    ("Paired IoU", "", paired),
    ("Paired IoU on the ladder", "-ladder", paired_ladder),
    ("Predicting a wrong answer", "", failure),
    ("Predicting a wrong answer on the ladder", "-ladder", failure_ladder),
    ("Faithfulness gain over a random order", "", faithfulness),
    ("Rank correlation with gain, among twins that kept their prediction", "", stable_and_faithful),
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
