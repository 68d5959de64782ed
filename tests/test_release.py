"""What users stored with a release opens whole, and its numbers are still given."""

import json
import os
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from scipy import stats

import lightning_xai as xai
from lightning_xai.cli import main
from tests.support import released_jobs

STORED = Path(__file__).parent / "stored/0.1.0"
READINGS = json.loads((STORED / "readings.json").read_text("utf-8"))
ADDED = ("/wiped",)
# The flip wipes out one Grad-CAM map, which counts as drift where the release left it out.
CHANGED = {
    f"image/drift/flip/grad_cam/{stat}"
    for stat in ("iou", "pearson", "spearman", "iou_flipped", "error_auroc", "degenerate")
}


def is_wilsons(value, low, high, n):
    """The only intervals that still stand. The release's others held the true value too seldom."""
    count = round(value * n)
    return 3 < count < n - 3 and np.allclose(
        stats.binomtest(count, n).proportion_ci(method="wilson"), (low, high)
    )


def holds(new, old):
    """Whether all of `old` is in `new`. Later versions may add entries."""
    if isinstance(old, dict):
        return all(name in new and holds(new[name], value) for name, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def test_the_report_opens_whole_and_draws():
    report, stored = (
        xai.Report.load(STORED / "report"),
        json.loads((STORED / "report/report.json").read_bytes()),
    )
    assert holds([asdict(section) for section in report.sections], stored["sections"])
    assert holds(vars(report), {name: stored[name] for name in ("about", "notes", "history")})
    pd.testing.assert_frame_equal(report.samples, pd.read_parquet(STORED / "report" / stored["samples"]))
    assert [[finding.level, finding.text] for _, finding in report.findings()] == READINGS["findings"]
    assert report.failed() == READINGS["failed"]
    assert set(report.table().query("failed_sanity").explainer) == {"random"}
    report.to_html("report.html")
    page = Path("report.html").read_text("utf-8")
    assert all(section.title in page for section in report.sections)


def test_the_checkpoint_and_the_detector_give_what_they_gave():
    model = xai.ConvNet.load_from_checkpoint(STORED / "last.ckpt").eval()
    digits = xai.DigitsDataModule().dataset("novel").tensors[0][:6]
    torch.testing.assert_close(model(digits), torch.tensor(READINGS["logits"]), atol=1e-4, rtol=1e-4)
    verdict = xai.Detector.load(STORED / "detector.safetensors")(model, digits)
    assert verdict.score.tolist() == pytest.approx(READINGS["scores"], rel=1e-3)
    assert verdict.flagged.tolist() == READINGS["flagged"]


def test_the_config_resumes_the_checkpoint_with_every_setting_and_its_trend(no_page, monkeypatch):
    # The command seeds through the environment.
    monkeypatch.setattr(os, "environ", os.environ.copy())
    shutil.copy(STORED / "last.ckpt", "last.ckpt")
    config = str(STORED / "config.yaml")
    main(["fit", "--config", config, "--ckpt_path", "last.ckpt", "--trainer.max_epochs", "3"])
    old, new = xai.Report.load(STORED / "report"), xai.Report.load("runs/small")
    assert new.history[: len(old.history)] == old.history
    assert {point["epoch"] for point in new.history} == {0, 1, 2}
    assert [section.settings for section in new.sections] == [section.settings for section in old.sections]
    saved, used = (yaml.safe_load(Path(path).read_bytes()) for path in (config, "runs/small/config.yaml"))
    saved["trainer"]["max_epochs"], saved["ckpt_path"] = 3, used["ckpt_path"]
    assert holds(used, saved)


@pytest.mark.parametrize("job", released_jobs.JOBS)
def test_the_recorded_numbers_are_unchanged(job):
    recorded = json.loads((STORED / "numbers.json").read_bytes())
    expected = {key.partition("/")[2]: stat for key, stat in recorded.items() if key.startswith(f"{job}/")}
    found = released_jobs.numbers(job)
    assert [key for key in found if not key.endswith(ADDED)] == list(expected)
    for key, (value, low, high, n) in expected.items():
        if f"{job}/{key}" in CHANGED:
            continue
        assert found[key][::3] == pytest.approx([value, n], rel=1e-4, abs=1e-5), key
        if low is None:
            assert found[key][1:3] == [None, None], key
        elif is_wilsons(value, low, high, n):
            assert found[key][1:3] == pytest.approx([low, high], rel=1e-4, abs=1e-5), key
