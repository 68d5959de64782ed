import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import lightning_xai as xai
from lightning_xai.audits.sentences import listed, told
from lightning_xai.core.shapes import Stat
from lightning_xai.metrics.differences import direction
from tests.support import toys

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_findings_name_a_split_as_one_and_once():
    assert listed(["id", "a", "b"]) == 'clean data and the "a" and "b" splits'
    assert listed("abcde") == 'the "a", "b", "c" and 2 more splits'
    labels = torch.arange(60) % 3
    shifts = {"high": xai.Transform(lambda x: x.roll(1, 1))}
    report = xai.evaluate(
        nn.Identity(), toys.loader(9 * torch.eye(3)[labels], labels), [xai.Calibration()], shifts
    )
    warnings = [finding.text for _, finding in report.findings() if finding.level == "warning"]
    assert [(text.count("high"), 'on the "high" split' in text) for text in warnings] == [(1, True)] * 2


def warned(model, clean, audit, shift):
    report = xai.evaluate(model, clean, [audit], {"s": shift})
    return " ".join(finding.text for _, finding in report.findings() if finding.level == "warning")


@pytest.mark.parametrize(("lost", "won"), [(30, 5), (12, 0), (5, 0), (30, 20), (5, 30)])
def test_a_paired_fall_in_accuracy_is_found_where_mcnemars_test_finds_it(lost, won):
    rows, labels = torch.arange(500), torch.zeros(500, dtype=torch.long)
    clean, twins = (
        toys.loader(torch.eye(2)[wrong.long()], labels, batch_size=500)
        for wrong in (rows < 100, (rows >= won) & (rows < 100 + lost))
    )
    found = "Accuracy falls" in warned(nn.Identity(), clean, xai.Calibration(), xai.Paired(twins))
    assert found == (stats.binomtest(lost, lost + won, alternative="greater").pvalue < 0.003)
    assert "Accuracy falls" not in warned(nn.Identity(), clean, xai.Calibration(), xai.Unpaired(twins))


@pytest.mark.parametrize("n", [8, 24, 500])
def test_changes_that_cancel_are_seldom_called_a_fall(n):
    rng = np.random.default_rng(0)
    for changes in (rng.normal(size=(3000, n)), rng.choice([-1, 0, 1], (3000, n), p=[0.1, 0.8, 0.1])):
        assert np.mean([direction(row) < 0 for row in changes]) < 0.005


class First(xai.Audit):
    def observe(self, probe):
        return {"first": probe.inputs.values[:, 0]}

    def describe(self, summary):
        return [xai.Finding("warning", "fallen") for _ in xai.fallen(summary, "first")]


class Highest(First):
    def summarise(self, summary):
        return [Stat(split, "", "first", float(rows["first"].max())) for split, rows in summary.rows.items()]


@pytest.mark.parametrize(
    ("audit", "by", "text"), [(First, 0.05, "fallen"), (First, 1e-4, ""), (Highest, 0.05, "")]
)
def test_an_outside_audit_is_paired_where_its_stat_is_a_mean_and_the_fall_matters(audit, by, text):
    clean = toys.loader(torch.randn(40, 3) + 1)
    assert warned(nn.Identity(), clean, audit(), xai.Transform(lambda x: x - by)) == text


def test_stats_that_are_no_means_use_the_pairing_too():
    class Bent(nn.Module):
        def forward(self, x):
            return torch.stack([x[:, 0], x[:, 1].abs()], 1)

    x = torch.randn(500, 2)
    labels = torch.multinomial(x.softmax(1), 1)[:, 0]
    cases = [
        (Bent(), 1, torch.tensor([1, 1.1]), xai.SurrogateFidelity, "less well"),
        (nn.Identity(), 3, 1.8, xai.Calibration, "worsens"),
    ]
    for model, scale, change, audit, word in cases:
        clean, twins = (toys.loader(scale * x * by, labels, batch_size=500) for by in (1, change))
        assert word in warned(model, clean, audit(), xai.Paired(twins))
        assert word not in warned(model, clean, audit(), xai.Unpaired(twins))


def test_a_small_effect_that_is_certain_does_not_read_as_zero():
    assert told(Stat("id", "", "gain", -0.0012, -0.002, -0.0004)) == "-0.0012 [-0.002, -0.0004]"
    assert told(Stat("id", "", "gain", 0.0012, -0.02, 0.02)) == "0.00 [-0.02, 0.02]"
