"""Every audit keeps one contract on every task and modality, also on those that a user adds."""

import numpy as np
import pytest
import torch
from torch import nn

import lightning_xai as xai
from lightning_xai import testing
from lightning_xai.modalities import MODALITIES
from lightning_xai.tasks import TASKS
from tests.support import outside, toys

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ANY_MODEL = [
    xai.AttributionDrift,
    xai.SurrogateFidelity,
    xai.SanityChecks,
    xai.AttributionStats,
    xai.Faithfulness,
    xai.EarlyWarning,
]
EVERY_AUDIT = [*ANY_MODEL, xai.Calibration, xai.SoftStability]
HALF = xai.Transform(lambda x: x * 0.5)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_every_audit_task_and_modality_is_in_the_contract():
    exported = {value for name in xai.__all__ if isinstance(value := getattr(xai, name), type)}
    assert {cls for cls in exported if issubclass(cls, xai.Audit) and cls.prefix} == set(EVERY_AUDIT)
    assert (set(testing.TASK_ROWS), set(testing.MODALITY_ROWS)) == (set(TASKS), set(MODALITIES))


@pytest.mark.parametrize("audit", EVERY_AUDIT)
def test_the_contract(audit):
    tasks, modalities = testing.TASK_ROWS | outside.TASK_ROWS, testing.MODALITY_ROWS | outside.MODALITY_ROWS
    applies = [task for task in tasks if audit in ANY_MODEL or task != "regression"]
    assert list(xai.check_audit(audit, tasks, modalities)) == [(t, m) for t in applies for m in modalities]


class InBatch(xai.Audit):
    def observe(self, probe):
        return {"place": torch.rand(len(probe)) + len(probe.shared)}


class Backward(xai.Audit):
    def observe(self, probe):
        with torch.enable_grad():
            probe.subject.call(probe.inputs).sum().backward()
        return {"first": probe.outputs[:, 0]}


class Never(xai.Audit):
    def prepare(self, run):
        raise xai.NotApplicable("No.")


@pytest.mark.parametrize(
    ("audit", "fault"), [(InBatch, "other numbers"), (Backward, "their gradients"), (Never, "every task")]
)
def test_an_audit_that_breaks_the_contract_is_told_how(audit, fault):
    with pytest.raises(AssertionError, match=fault):
        xai.check_audit(audit)


def test_a_region_of_a_grid_of_outputs_is_explained_on_a_new_modality():
    body, draw = outside.MODALITY_ROWS[outside.Waves]()
    model, waves = nn.Sequential(body, nn.Tanh(), outside.TASK_ROWS[outside.Regions]()[0]), draw(6)
    adapter = xai.Adapter(task=outside.Regions, modality=outside.Waves, output="logits")

    def saliency(inputs):
        outputs = model(inputs := inputs.clone().requires_grad_())
        region = model(waves) >= model(waves).mean((1, 2), keepdim=True)
        means = [own[cells].mean() for own, cells in zip(outputs, region, strict=True)]
        return torch.autograd.grad(sum(means), inputs)[0].abs()

    torch.testing.assert_close(xai.explain(model, waves, "saliency", adapter=adapter), saliency(waves))
    report = xai.evaluate(model, [waves], xai.default_callbacks(), adapter=adapter)
    pairs = zip(saliency(waves).sum(1), saliency(2 * waves).sum(1), strict=True)
    expected = np.mean([np.corrcoef(clean, twin)[0, 1] for clean, twin in pairs])
    assert report.scalars()["drift/gain/saliency/pearson"] == pytest.approx(expected, abs=1e-5)
    assert (report.about["task"], report.about["input"], len(report.sections)) == ("regions", "waves", 4)
    report.to_html("report.html")


def mlp(outputs=3):
    return nn.Sequential(nn.Linear(10, 8), nn.Tanh(), nn.Linear(8, outputs))


class ChannelsLast(nn.Sequential):
    def forward(self, x):
        return super().forward(x.permute(0, 3, 1, 2))


def signal_model():
    return nn.Sequential(nn.Conv1d(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(40, 3))


KINDS = {
    "channels last": (lambda: ChannelsLast(*toys.cnn()), (12, 12, 3), None),
    "bfloat16": (lambda: toys.cnn().bfloat16(), (3, 12, 12), None),
    "float64": (lambda: mlp().double(), (10,), None),
    "signal": (signal_model, (2, 12), None),
    "two targets": (lambda: mlp(2), (10,), 2),
}


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("kind", KINDS)
def test_every_audit_gives_finite_numbers_that_survive_saving(kind, count, tmp_path):
    build, shape, targets = KINDS[kind]

    def data(n):
        return toys.loader(torch.rand(n, *shape), torch.randn(n, targets) if targets else toys.labels(n))

    shifts = {"half": HALF, "longer": xai.Unpaired(data(count + 3)), "shorter": xai.Unpaired(data(1))}
    audits = [audit() for audit in (ANY_MODEL if targets else EVERY_AUDIT)]
    report = xai.evaluate(build(), data(count), audits, shifts)
    found = report.table()
    assert np.isfinite(found.value).all()
    assert not ((found.low > found.value) | (found.high < found.value)).any()
    assert {"drift/half/saliency/iou", "drift/longer/saliency/unpaired_iou"} <= set(report.scalars())
    report.save(tmp_path)
    assert xai.Report.load(tmp_path).sections == report.sections
