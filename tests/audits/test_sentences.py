import pytest
import torch
from torch import nn

import lightning_xai as xai
from lightning_xai.audits.sentences import listed, told
from lightning_xai.core.shapes import Stat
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


def test_a_small_effect_that_is_certain_does_not_read_as_zero():
    assert told(Stat("id", "", "gain", -0.0012, -0.002, -0.0004)) == "-0.0012 [-0.002, -0.0004]"
    assert told(Stat("id", "", "gain", 0.0012, -0.02, 0.02)) == "0.00 [-0.02, 0.02]"
