import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics.functional.classification import multiclass_calibration_error

import lightning_xai as xai
from lightning_xai.audits import calibration
from tests.support import toys
from tests.support.results import sentences

pytestmark = pytest.mark.filterwarnings("ignore:No shifts were given")


def scalars(model, data, audit, shifts=None, **options):
    return xai.evaluate(model, data, [audit], shifts or {}, **options).scalars()


def test_calibration_is_pooled_and_matches_torchmetrics():
    torch.manual_seed(0)
    logits, labels = torch.randn(500, 5) * 2, torch.randint(5, (500,))
    shifts = {"novel": xai.Novel(toys.loader(logits, labels + 50))}
    found = scalars(nn.Identity(), toys.loader(logits, labels), xai.Calibration(chunk_size=32), shifts)
    assert found["calibration/id/ece"] == pytest.approx(
        multiclass_calibration_error(logits, labels, 5, 15).item(), abs=1e-6
    )
    assert found["calibration/id/nll"] == pytest.approx(F.cross_entropy(logits, labels).item(), abs=1e-5)
    brier = (logits.softmax(1) - F.one_hot(labels)).square().sum(1).mean().item()
    assert found["calibration/id/brier"] == pytest.approx(brier, abs=1e-6)
    assert found["calibration/novel/ece"] == pytest.approx(found["calibration/novel/confidence"])
    assert "calibration/novel/accuracy" not in found


def test_a_confidence_of_one_shares_the_last_bin():
    data = toys.loader(torch.tensor([[0.95, 0.05], [1.0, 0.0]]), torch.tensor([0, 1]))
    assert scalars(nn.Identity(), data, xai.Calibration())["calibration/id/ece"] == pytest.approx(0.475)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_a_small_split_is_not_called_worse_calibrated_for_its_size():
    def calibrated(labels):
        return toys.loader(
            torch.tensor([0.55, 0.45]).expand(len(labels), 2), torch.tensor(labels), batch_size=500
        )

    # Two misses in a row are common at a confidence of 0.55.
    shifts = {"small": xai.Unpaired(calibrated([1, 1]))}
    report = xai.evaluate(nn.Identity(), calibrated([0] * 550 + [1] * 450), [xai.Calibration()], shifts)
    assert report.scalars()["calibration/small/ece"] == pytest.approx(0.55)
    assert not any("worsens" in text for text in sentences(report))


def test_a_large_ece_from_few_samples_is_not_cleared():
    data = toys.loader(torch.tensor([[0.6, 0.4]] * 3), torch.tensor([0, 1, 1]))
    report = xai.evaluate(nn.Identity(), data, [xai.Calibration()], {})
    assert [finding.level for _, finding in report.findings()] == ["note"]


def test_bins_are_closed_above():
    assert calibration.ece(np.array([0.95, 1.0]), np.array([1, 0]), 15).value == pytest.approx(0.475)
    assert calibration.bin_of(np.float32([0.8, 0.80001, 1.0]), 10).tolist() == [7, 8, 9]


def test_the_calibrated_floor_is_what_calibrated_models_read():
    rng = np.random.default_rng(0)
    confidence = rng.uniform(0.3, 1, 128)
    readings = [calibration.ece(confidence, rng.random(128) < confidence, 15).value for _ in range(500)]
    assert calibration.calibrated_ece(confidence, 15, rng).value == pytest.approx(np.mean(readings), abs=0.01)
