import csv
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_xai.cli.report import main
from lightning_xai.reporting.comparison import compare
from lightning_xai.reporting.words import interval
from tests.support.report_samples import MARKUP, make_report


def noise_rows(comparison):
    return comparison.stats.query("split == 'noise' and explainer == 'saliency' and stat == 'iou'")


def with_about(report, **about):
    report.about |= about
    return report


@settings(derandomize=True, max_examples=10, deadline=None, database=None)
@given(st.lists(st.floats(-1, 1), min_size=2, max_size=4))
def test_seeds_give_numpys_mean_and_sample_deviation(shifts):
    runs = [make_report(seed=seed, shift=shift) for seed, shift in enumerate(shifts)]
    comparison = compare([*runs, make_report(model="Other"), runs[0]])
    seeds, other = noise_rows(comparison).to_dict("records")
    assert (seeds["model"], seeds["runs"]) == ("Net", len(shifts))
    assert (seeds["mean"], seeds["sd"]) == pytest.approx((np.mean(shifts) + 0.2, np.std(shifts, ddof=1)))
    assert np.isnan(other["sd"])
    assert (other["low"], other["high"]) == pytest.approx((0.18, 0.22))
    assert comparison.warnings == []


def test_hyperparameters_and_sizes_tell_models_of_one_class_apart():
    runs = [make_report(), with_about(make_report(), hyperparameters={"lr": 0.1000001})]
    assert list(noise_rows(compare(runs))["model"]) == ["Net (lr=0.1)", "Net (lr=0.1000001)"]
    runs = [make_report(), with_about(make_report(), parameters=99)]
    assert list(noise_rows(compare(runs))["model"]) == ["Net (parameters=1234)", "Net (parameters=99)"]


@pytest.mark.parametrize(
    ("other", "named"),
    [
        (make_report(seed=1, top=0.5), "top=0.5"),
        (with_about(make_report(seed=1), stage="test"), "stage=test"),
    ],
)
def test_runs_that_measured_differently_are_pointed_out_and_not_averaged(other, named):
    comparison = compare([make_report(), other])
    assert list(noise_rows(comparison)["runs"]) == [1, 1]
    assert f"Net with {named}" in str(comparison)
    assert "Not comparable in overlap" in comparison.warnings[0]


def test_only_the_stats_of_a_changed_shift_or_explainer_are_kept_apart():
    first = make_report(shifts={"noise": "3"}, explainers={"saliency": "S()", "grad_cam": "G()"})
    second = make_report(seed=1, shifts={"noise": "5"}, explainers={"saliency": "S()", "rollout": "R()"})
    comparison = compare([first, second])
    assert set(comparison.stats.query("runs == 1")["split"]) == {"noise"}
    (warning,) = comparison.warnings
    assert "shift noise differs (3 in report 1; 5 in report 2)" in warning


@pytest.mark.parametrize(
    ("other", "warning"),
    [
        (with_about(make_report(), train_seed=None), "do not each have a seed of their own"),
        (with_about(make_report(seed=1), epoch=9), "different epochs (2 in report 1; 9 in report 2)"),
        (with_about(make_report(seed=1), classes=list("abcd")), "differ in their classes"),
        (make_report(seed=1, predictions=[0] * 8), "different numbers of samples"),
        (replace(make_report(seed=1), sections=[]), "overlap did not run in report 2"),
    ],
)
def test_other_doubts_are_pointed_out(other, warning):
    (found,) = compare([make_report(), other]).warnings
    assert warning in found


def test_predicted_classes_count_each_sample_once_and_absent_classes_as_zero():
    runs = [make_report(predictions=[0, 0, 0, 3]), make_report(seed=1, predictions=[0, 0, 0, 0])]
    found = compare(runs).predictions.query("split == 'noise'")
    assert found[["class", "count", "share"]].to_numpy().tolist() == [
        ["cat", 3.5, 0.875],
        ["007", 0.5, 0.125],
    ]
    assert list(found["sd"]) == pytest.approx([np.std([0.25, 0], ddof=1)] * 2)
    assert compare([with_about(make_report(), task="regression", classes=[])]).predictions.empty


def test_the_command_writes_a_page_markdown_and_csv_with_names_as_text(capsys):
    for seed in (0, 1):
        make_report(model="=cmd|x", seed=seed, shift=-0.4 + 0.1 * seed, failed=bool(seed)).save(
            f"r{seed}/xai/val"
        )
    main(["r0", "r1", "r1/xai/val", "--out", "out"])
    markdown, page = (Path(f"out/comparison.{kind}").read_text("utf-8") for kind in ("md", "html"))
    assert markdown in capsys.readouterr().out
    assert r"| broken (failed check) | =cmd\|x | -0.250 ± 0.071 |" in markdown
    assert "broken (failed check)" in page
    assert MARKUP not in page + markdown
    assert "fog_3" not in page + markdown

    stats, classes = (
        list(csv.DictReader(Path(f"out/{name}.csv").read_text("utf-8").splitlines()))
        for name in ("comparison", "predictions")
    )
    assert (stats[0]["model"], float(stats[0]["mean"])) == ("'=cmd|x", pytest.approx(-0.25))
    assert {row["explainer"] for row in stats if row["failed_sanity"] == "True"} == {"broken"}
    assert "fog_3" in {row["split"] for row in stats}
    assert {row["class"] for row in classes} == {"cat", "'=1+1", MARKUP}


def test_the_command_makes_the_page_of_one_run_and_names_a_missing_one(capsys):
    make_report().save("killed/xai/val")
    main(["killed"])
    assert "Maps hold on noise." in capsys.readouterr().out
    assert "Maps hold on noise." in Path("comparison/report.html").read_text("utf-8")
    with pytest.raises(SystemExit, match="No report in nowhere"):
        main(["killed", "nowhere"])


def test_runs_that_share_a_seed_are_not_averaged():
    rows = noise_rows(compare([make_report(), with_about(make_report(shift=0.3), epoch=9)]))
    assert list(rows["model"]) == ["Net in report 1", "Net in report 2"]
    assert list(rows["mean"]) == pytest.approx([0.2, 0.5])


def test_only_narrow_intervals_take_exponents():
    assert interval(-0.2, -0.00047) == "[-0.200, 0.000]"
    assert interval(0.0001, 0.0003) == "[1.0e-04, 3.0e-04]"
