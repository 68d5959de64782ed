"""The shared pass, Integrated Gradients and the faster view."""

from collections import Counter

import pytest
import torch
from torch import nn

import lightning_xai as xai
from tests.support import toys
from tests.support.results import sentences

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


def inputs_seen(audits, count=80):
    model, seen = toys.cnn(), Counter()
    model.register_forward_pre_hook(
        lambda _, args: seen.update(row.detach().numpy().tobytes() for row in args[0])
    )
    xai.evaluate(
        model, toys.image_loader(count), audits, {"a": xai.Corruption("contrast"), "b": xai.Corruption("fog")}
    )
    return seen


def test_no_logit_or_map_is_computed_twice():
    drifts = [xai.AttributionDrift(), xai.AttributionDrift([xai.GradCAM(name="again")], 0.1, name="other")]
    seen = inputs_seen([xai.Calibration(), xai.SurrogateFidelity(), *drifts])
    # Four samples are also used to read the model, and one of them, disturbed four ways, to find its layers.
    assert len(seen) == 3 * 80 + 4
    assert sum(times > 1 for times in seen.values()) == 4
    assert seen == inputs_seen([xai.AttributionDrift()])


def test_equal_explainers_share_their_maps_across_audits():
    def audit(name):
        return xai.AttributionDrift([xai.IntegratedGradients(steps=3)], name=name)

    assert inputs_seen([audit("a"), audit("b")], 8) == inputs_seen([audit("a")], 8)


@pytest.mark.parametrize("device", DEVICES)
def test_results_depend_on_neither_batch_size_nor_company_nor_device(device):
    def run(audits, batch_size, device):
        data = toys.image_loader(70, batch_size=batch_size)
        shifts = {
            "noise": xai.Corruption("gaussian_noise"),
            "other": xai.Unpaired(toys.image_loader(9, seed=1)),
        }
        return xai.evaluate(toys.cnn(activation=nn.Tanh).to(device), data, audits, shifts).scalars()

    def audits(**common):
        return [
            xai.AttributionDrift(**common),
            xai.Calibration(**common),
            xai.SurrogateFidelity(**common),
            xai.SoftStability(max_samples=3, **common),
        ]

    apart = {key: value for audit in audits(chunk_size=7) for key, value in run([audit], 5, "cpu").items()}
    assert run(audits(), 64, device) == pytest.approx(apart, abs=1e-4 if device == "cpu" else 0.03)


def test_fewer_samples_nest_in_more():
    def chosen(count):
        report = xai.evaluate(toys.cnn(), toys.image_loader(40), [xai.Calibration(max_samples=count)], {})
        return set(report.samples["index"])

    assert chosen(5) < chosen(20) != set(range(20))


def test_the_trained_resnet_gives_the_known_figures(data_root, weights_root):
    data = xai.CIFAR10DataModule(data_root, download=False, corruptions=["gaussian_noise_1"], novel=["svhn"])
    model = xai.ResNet18(weights=weights_root / "resnet18_cifar10.safetensors")
    audits = [xai.AttributionDrift(["saliency"], max_samples=64), xai.Calibration(max_samples=200)]
    found = xai.evaluate(model, data.test_dataloader(), audits, data.shifts).scalars()
    assert found["calibration/id/accuracy"] == pytest.approx(0.90, abs=0.06)
    assert found["drift/gaussian_noise_1/saliency/iou"] == pytest.approx(0.244, abs=0.02)
    assert found["drift/svhn/saliency/unpaired_iou"] == pytest.approx(0.143, abs=0.02)


pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

HALF = xai.Transform(lambda x: x * 0.5)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def mlp(outputs=3):
    return nn.Sequential(nn.Linear(10, 8), nn.Tanh(), nn.Linear(8, outputs))


def table(count):
    return torch.randn(count, 10), torch.arange(count) % 3


def test_an_audit_gives_the_same_numbers_in_company_as_alone():
    model, clean, other = toys.cnn(), toys.image_loader(70), toys.image_loader(9, seed=3)
    shifts = {"a": xai.Corruption("gaussian_noise", 5), "b": xai.Unpaired(toys.image_loader(80, seed=1))}

    def audits():
        return [
            xai.AttributionDrift(max_samples=67),
            xai.AttributionDrift(name="few", max_samples=5, shifts={"a": HALF, "b": xai.Novel(other)}),
            xai.AttributionStats(max_samples=7),
            xai.SoftStability(["saliency"], max_samples=3),
            xai.Faithfulness(["saliency"], max_samples=2, data=other),
            xai.SanityChecks(max_samples=4),
            xai.SurrogateFidelity(max_samples=30),
            xai.EarlyWarning(max_samples=21),
            xai.Calibration(),
        ]

    alone = {k: v for a in audits() for k, v in xai.evaluate(model, clean, [a], shifts).scalars().items()}
    assert xai.evaluate(model, clean, audits(), shifts).scalars() == pytest.approx(alone, rel=1e-3, abs=1e-4)


def test_a_figure_that_two_audits_can_draw_is_shown_once_from_the_most_samples():
    audits = [xai.AttributionStats(["saliency"], max_samples=5), xai.AttributionDrift(["saliency"])]
    audits += [xai.Calibration(), xai.Calibration(name="other", shifts={"half": HALF})]
    report = xai.evaluate(mlp(), toys.loader(*table(12)), audits, {})
    assert [[grid.key for grid in section.grids] for section in report.sections] == [
        [],
        ["columns"],
        ["predicted_classes"],
        ["predicted_classes"],
    ]


def test_samples_that_are_not_finite_are_counted_by_each_audit_and_told_once():
    x, y = table(6)
    x[2, 0] = torch.nan
    report = xai.evaluate(mlp(), toys.loader(x, y), [xai.Calibration(), xai.SurrogateFidelity()], {})
    assert report.scalars()["calibration/id/non_finite"] == report.scalars()["fidelity/id/non_finite"] == 1
    assert sum("NaN" in text for text in sentences(report)) == 1
