"""The public behaviour, checked from outside against independent computations."""

import captum.attr
import numpy as np
import pytest
import torch
import toys
from scipy import stats
from sklearn.metrics import roc_curve
from torch import nn

import lightning_xai as xai
from lightning_xai.audits.findings.figures import listed, told
from lightning_xai.metrics.intervals import auroc
from lightning_xai.reporting.shapes import Stat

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


def mlp(outputs=3):
    return nn.Sequential(nn.Linear(10, 8), nn.Tanh(), nn.Linear(8, outputs))


def table(count):
    return torch.randn(count, 10), torch.arange(count) % 3


def sentences(report):
    return [finding.text for _, finding in report.findings()]


def values(report, split, stat):
    rows = report.samples.query("split == @split and stat == @stat")
    return rows.sort_values("index").value.to_numpy()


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


def test_drift_is_that_of_captum_maps_for_the_clean_prediction():
    model, images = toys.cnn(), toys.images(6)
    flip = xai.Transform(lambda x: 1 - x)
    report = xai.evaluate(model, toys.loader(images), [xai.AttributionDrift(["saliency"])], {"flip": flip})
    saliency, target = captum.attr.Saliency(model), model(images).argmax(1)
    clean, twin = (saliency.attribute(x, target).sum(1).flatten(1).numpy() for x in (images, 1 - images))
    tops = [[set(np.argsort(-row)[:51]) for row in maps] for maps in (clean, twin)]
    expected = {
        "iou": [len(a & b) / len(a | b) for a, b in zip(*tops, strict=True)],
        "pearson": [stats.pearsonr(a, b)[0] for a, b in zip(clean, twin, strict=True)],
        "spearman": [stats.spearmanr(a, b)[0] for a, b in zip(clean, twin, strict=True)],
    }
    for stat, oracle in expected.items():
        assert values(report, "flip", stat) == pytest.approx(oracle, abs=1e-4)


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


def test_a_part_kept_out_of_mixed_precision_stays_out():
    class FullPrecisionHead(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Linear(10, 10_000), nn.Linear(10_000, 3)

        def forward(self, x):
            hidden = self.body(x)
            with torch.autocast("cpu", enabled=False):
                return self.head(hidden.float())

    model, (x, y) = FullPrecisionHead(), table(4)
    report = xai.evaluate(model, toys.loader(x, y), [xai.Calibration(precision="bf16-mixed")], {})
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        expected = model(x).softmax(1).amax(1)
    assert values(report, "id", "confidence") == pytest.approx(expected.numpy(), abs=1e-4)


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


def test_bands_of_a_probability_stay_within_zero_and_one():
    model = nn.Linear(10, 3, bias=False)
    model.weight.data *= 50
    report = xai.evaluate(model, toys.loader(*table(3)), [xai.Faithfulness()], {})
    series = [s for curve in report.sections[0].curves if curve.key != "saco" for s in curve.series]
    assert min(min(s.low) for s in series) == 0
    assert max(max(s.high) for s in series) == 1


def test_the_early_warning_draws_the_roc_curve_of_its_scores():
    shifts = {"wide": xai.Unpaired(toys.loader(1.5 * torch.randn(40, 10)))}
    report = xai.evaluate(mlp(), toys.loader(*table(90)), [xai.EarlyWarning()], shifts)
    (curve,) = (curve for curve in report.sections[0].curves if curve.key == "roc")
    clean, wide = (
        scores[np.isfinite(scores)] for scores in (values(report, s, "score") for s in ("id", "wide"))
    )
    false, true, _ = roc_curve([0] * len(clean) + [1] * len(wide), [*clean, *wide], drop_intermediate=False)
    assert curve.series[0].y == pytest.approx([true[false <= x].max() for x in curve.series[0].x])
    # Settings decide whether two runs can be compared, so they hold nothing that depends on the model.
    assert "layers" not in report.sections[0].settings


def test_a_detector_with_too_few_samples_is_not_blamed_for_missing_failures():
    shifts = {"new": xai.Novel(toys.loader(*table(20)))}
    report = xai.evaluate(mlp(), toys.loader(*table(30)), [xai.EarlyWarning()], shifts)
    assert not any("unflagged" in text for text in sentences(report))
    assert any("too few to flag" in text for text in sentences(report))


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


def test_a_ladder_does_not_average_p_values():
    shifts = dict(list(xai.corruption_ladder().items())[:25])
    found = xai.evaluate(
        toys.cnn(), toys.image_loader(12), [xai.AttributionStats(["saliency"])], shifts
    ).scalars()
    each = [found[f"stats/{name}/saliency/p_value"] for name, shift in shifts.items() if shift.severity == 5]
    assert found["stats/severity_5/saliency/p_value"] == pytest.approx(min(1, min(each) * len(each)))


def test_a_perfect_auroc_from_few_samples_is_uncertain():
    found = auroc(np.array([0.0, 1.0]), np.array([2.0, 3.0]))
    assert (found.value, found.high) == (1, 1)
    assert found.low < 0.5


def test_a_copy_of_a_sample_does_not_leak_it_into_its_own_surrogate():
    model, x = nn.Sequential(nn.Linear(200, 64), nn.ReLU(), nn.Linear(64, 3)), torch.randn(60, 200)
    once, twice = (
        xai.evaluate(model, toys.loader(rows), [xai.SurrogateFidelity()], {}).scalars()
        for rows in (x, x.repeat(2, 1))
    )
    assert twice == pytest.approx(once, abs=1e-4)
    assert twice["fidelity/id/linearity"] < 0.5


def test_any_model_of_one_category_is_linear():
    data = toys.loader(torch.eye(10).repeat(20, 1), batch_size=200)
    found = xai.evaluate(mlp(), data, [xai.SurrogateFidelity()], {}).scalars()
    assert found["fidelity/id/linearity"] == pytest.approx(1, abs=1e-3)


def test_samples_that_are_not_finite_are_counted_by_each_audit_and_told_once():
    x, y = table(6)
    x[2, 0] = torch.nan
    report = xai.evaluate(mlp(), toys.loader(x, y), [xai.Calibration(), xai.SurrogateFidelity()], {})
    assert report.scalars()["calibration/id/non_finite"] == report.scalars()["fidelity/id/non_finite"] == 1
    assert sum("NaN" in text for text in sentences(report)) == 1


def test_a_small_effect_that_is_certain_does_not_read_as_zero():
    assert told(Stat("id", "", "gain", -0.0012, -0.002, -0.0004)) == "-0.0012 [-0.002, -0.0004]"
    assert told(Stat("id", "", "gain", 0.0012, -0.02, 0.02)) == "0.00 [-0.02, 0.02]"


def test_degenerate_maps_on_one_condition_of_a_ladder_are_told():
    class Blank(xai.Corruption):
        def twin(self, probe):
            return probe.inputs.with_values(probe.inputs.values * 0)

    model = nn.Sequential(nn.Conv2d(3, 3, 16, bias=False), nn.Flatten(), nn.Tanhshrink())
    shifts = dict(list(xai.corruption_ladder().items())[:24]) | {"blank": Blank("contrast", 5)}
    report = xai.evaluate(model, toys.image_loader(4), [xai.AttributionDrift(["saliency"])], shifts)
    assert any(text.startswith('On the "blank" split, 4 of 4 samples') for text in sentences(report))
