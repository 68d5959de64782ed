"""A model that rules classes out, with a very low logit or -inf."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lightning_xai as xai
from lightning_xai.tasks import Classification
from tests.support import toys

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FILLS = [-1e4, -1e9, -torch.inf]


class Masking(nn.Module):
    """A sample's large inputs each rule out a class, but never the first."""

    def __init__(self, net, fill, then=lambda logits: logits):
        super().__init__()
        self.net, self.fill, self.then = net, fill, then

    def forward(self, x):
        logits = self.net(x)
        return self.then(logits.masked_fill(F.pad(x[:, 1 : logits.shape[1]] > 0.6, (1, 0)), self.fill))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def scalars(model, audits, *tensors):
    shifts = {"less": xai.Transform(lambda x: 0.7 * x)}
    return xai.evaluate(model, toys.loader(*tensors, batch_size=500), audits, shifts).scalars()


def test_only_minus_infinity_beside_a_finite_logit_is_usable():
    inf = torch.inf
    rows = torch.tensor([[1, -inf], [1, -1e9], [-inf, -inf], [1, inf], [1, torch.nan]])
    assert Classification([2]).finite(rows).tolist() == [True, True, False, False, False]
    assert Classification([1]).finite(rows[:, 1:]).tolist() == [False, True, False, False, False]


@pytest.mark.parametrize("fill", FILLS)
def test_a_class_that_is_always_masked_changes_no_number(fill):
    net, x, y = (
        nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)),
        torch.randn(60, 6),
        toys.labels(60),
    )
    explainers = ["saliency", "integrated_gradients", "lime"]
    kinds = xai.AttributionDrift, xai.SanityChecks, xai.AttributionStats, xai.Faithfulness, xai.SoftStability

    def found(model, labels):
        audits = [kind(explainers, max_samples=4) for kind in kinds]
        return scalars(model, [*audits, xai.Calibration(), xai.SurrogateFidelity()], x, labels)

    masked = nn.Sequential(net, nn.ConstantPad1d((1, 0), fill))
    assert found(masked, y + 1) == pytest.approx(found(net, y), abs=1e-4)


def test_masks_that_differ_between_samples_read_alike_whatever_their_value():
    net, x = nn.Linear(6, 4), torch.randn(90, 6)
    labels = Masking(net, -1e9)(x).argmax(1)

    def found(fill):
        audits = [xai.EarlyWarning(), xai.Faithfulness(["kernel_shap"], max_samples=4), xai.Calibration()]
        return scalars(Masking(net, fill), audits, x, labels)

    first, *others = map(found, FILLS)
    assert first["calibration/id/accuracy"] == 1
    assert others == [pytest.approx(first)] * 2


@pytest.mark.parametrize("then", [torch.clone, nn.Softmax(1), nn.LogSoftmax(1)])
def test_a_linear_model_stays_linear_under_masks_that_differ(then):
    found = scalars(
        Masking(nn.Linear(6, 4), -torch.inf, then), [xai.SurrogateFidelity()], torch.randn(300, 6)
    )
    assert (
        min(
            found[f"fidelity/{split}/{stat}"]
            for split in ("id", "less")
            for stat in ("linearity", "agreement")
        )
        > 0.98
    )


def test_masks_earn_a_surrogate_no_credit():
    class Erratic(nn.Module):
        def forward(self, x):
            return (99 * x[:, -4:]).sin() + 9 * torch.arange(4)

    found = scalars(Masking(Erratic(), -1e9), [xai.SurrogateFidelity()], torch.randn(100, 80))
    assert found["fidelity/id/linearity"] < 0.05


def test_a_label_that_is_masked_leaves_no_nll_of_the_other_samples():
    model, data = nn.ConstantPad1d((0, 1), -torch.inf), toys.loader(torch.eye(2)[[0] * 3], torch.arange(3))
    report = xai.evaluate(model, data, [xai.Calibration()], {})
    assert report.scalars()["calibration/id/accuracy"] == pytest.approx(1 / 3)
    assert "calibration/id/nll" not in report.scalars()
    assert "nll is infinite for 1 of" in report.findings()[0][1].text
