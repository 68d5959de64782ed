"""Drift, calibration and fidelity against closed forms and other libraries."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toys
from captum import attr
from scipy import stats
from sklearn.neural_network import MLPRegressor
from torch import nn
from torchmetrics.functional.classification import multiclass_calibration_error

import lightning_xai as xai

pytestmark = pytest.mark.filterwarnings("ignore:No shifts were given")


def scalars(model, data, audit, shifts=None, **options):
    return xai.evaluate(model, data, [audit], shifts or {}, **options).scalars()


def test_paired_drift_explains_the_clean_class_on_both_sides():
    model, images = toys.cnn(), toys.images(12) * 8 - 4
    twins = -images
    target = model(images).argmax(1)
    held = (model(twins).argmax(1) == target).numpy()
    maps = [
        attr.Saliency(model).attribute(x.clone().requires_grad_(), target).sum(1).flatten(1).numpy()
        for x in (images, twins)
    ]
    tops = [m > np.quantile(m, 0.8, axis=1, keepdims=True) for m in maps]
    iou = (tops[0] & tops[1]).sum(1) / (tops[0] | tops[1]).sum(1)
    found = scalars(
        model, toys.loader(images), xai.AttributionDrift(["saliency"]), {"n": xai.Transform(torch.neg)}
    )
    assert 0 < held.sum() < 12
    assert found["drift/n/saliency/iou"] == pytest.approx(iou.mean())
    assert found["drift/n/saliency/iou_held"] == pytest.approx(iou[held].mean())
    assert found["drift/n/saliency/iou_flipped"] == pytest.approx(iou[~held].mean())
    spearman = np.mean([stats.spearmanr(a, b)[0] for a, b in zip(*maps, strict=True)])
    assert found["drift/n/saliency/spearman"] == pytest.approx(spearman, abs=1e-5)


class Square(nn.Module):
    """Its gradient is the input, times a sign."""

    def __init__(self, sign=1.0):
        super().__init__()
        self.sign = sign

    def forward(self, x):
        total = self.sign * x.square().flatten(1).sum(1) / 2
        return torch.stack([total, total - 1], 1)


@pytest.mark.parametrize("sign", [1.0, -1.0])
def test_a_zero_map_is_left_out_and_counted(sign):
    images = toys.images()
    images[2] = 0
    audit = xai.AttributionDrift(["saliency", "integrated_gradients"])
    table = xai.evaluate(
        Square(sign), toys.loader(images), [audit], {"t": xai.Transform(lambda x: x.flip(3))}
    ).table()
    rows = table[table.split == "t"].set_index(["explainer", "stat"])
    for explainer in ("saliency", "integrated_gradients"):
        assert rows.value[explainer, "degenerate"] == 1
        assert rows.n[explainer, "iou"] == 3
        assert 0 < rows.value[explainer, "iou"] < 0.3
    assert table.value.notna().all()


@pytest.mark.parametrize(("kept", "levels"), [(1.0, ["ok"]), (0.0, ["warning", "note"])])
def test_maps_that_a_shift_wipes_out_are_not_said_to_survive(kept, levels):
    shifts = {"same": xai.Transform(torch.neg), "scaled": xai.Transform(lambda x: kept * x)}
    report = xai.evaluate(
        Square(), toys.loader(toys.images(12)), [xai.AttributionDrift(["saliency"])], shifts
    )
    assert [finding.level for _, finding in report.findings()] == levels


def test_with_no_valid_sample_a_stat_is_left_out():
    found = scalars(
        Square(),
        toys.loader(torch.zeros(4, 3, 8, 8)),
        xai.AttributionDrift(["saliency"]),
        {"t": xai.Transform(torch.neg)},
    )
    assert found == {"drift/id/saliency/degenerate": 4, "drift/t/saliency/degenerate": 4}


def test_unpaired_drift_of_unrelated_maps_is_at_chance_like_its_control():
    clean = toys.loader(toys.images(200))
    # The clean images themselves, to show that a bare loader's rows are not taken for twins.
    found = scalars(Square(), clean, xai.AttributionDrift(["saliency"]), {"other": xai.Unpaired(clean)})
    for split in ("id", "other"):
        assert found[f"drift/{split}/saliency/unpaired_iou"] == pytest.approx(1 / 9, abs=0.02)
        assert f"drift/{split}/saliency/iou" not in found


def test_nan_samples_are_counted_in_every_audit():
    images = toys.images(8)
    images[1, 0, 0, 0] = torch.nan
    report = xai.evaluate(
        toys.cnn(),
        toys.loader(images, toys.labels(8)),
        xai.default_callbacks(),
        {"c": xai.Corruption("contrast")},
    )
    table = report.table().set_index(["audit", "split", "explainer", "stat"])
    for audit in ("drift", "calibration", "stability", "fidelity"):
        assert table.value[audit, "id", "", "non_finite"] == table.value[audit, "c", "", "non_finite"] == 1
    assert table.n["calibration", "c", "", "ece"] == table.n["fidelity", "id", "", "linearity"] == 7
    assert table.n["drift", "c", "saliency", "iou"] == table.n["stability", "id", "saliency", "rate_r1"] == 7
    assert table.value.notna().all()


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


def test_a_linear_model_is_linear_on_every_split():
    torch.manual_seed(0)
    model, rows = nn.Linear(6, 3), torch.randn(200, 6) * torch.logspace(-2, 3, 6)
    data = toys.loader(rows, model(rows).argmax(1))
    found = scalars(model, data, xai.SurrogateFidelity(), {"far": xai.Unpaired(toys.loader(rows * 3 + 5))})
    assert found["fidelity/id/linearity"] == pytest.approx(1, abs=1e-4)
    assert found["fidelity/far/linearity"] == pytest.approx(1, abs=1e-4)
    assert (found["fidelity/id/agreement"], found["fidelity/id/accuracy_gap"]) == (1, 0)


class Noise(nn.Module):
    def forward(self, x):
        return torch.sin(1000 * x.flatten(1)[:, :3])


@pytest.mark.parametrize("fit_on", ["nothing", "itself", "a copy"])
def test_no_sample_is_scored_by_a_fit_that_saw_it_or_its_twin(fit_on):
    images = toys.images(60)
    clean = toys.loader(images)
    audit = xai.SurrogateFidelity(
        {"nothing": None, "itself": clean, "a copy": toys.loader(images.flip(0))}[fit_on]
    )
    found = scalars(Noise(), clean, audit, {"twin": xai.Transform(lambda x: x + 1e-6)})
    assert found["fidelity/id/linearity"] < 0.05
    assert found["fidelity/twin/linearity"] == pytest.approx(found["fidelity/id/linearity"], abs=0.01)


def test_the_surrogate_is_never_refitted():
    rows = torch.linspace(0.5, 2, 100)[:, None]
    shifts = {"negative": xai.Unpaired(toys.loader(-rows, rows))}
    found = scalars(nn.PReLU(init=-1), toys.loader(rows, rows), xai.SurrogateFidelity(), shifts)
    assert found["fidelity/negative/linearity"] == pytest.approx(
        1 - 4 * float(rows.square().mean() / rows.var(correction=0)), rel=1e-3
    )
    assert found["fidelity/negative/rmse_gap"] == pytest.approx(
        2 * float(rows.square().mean()) ** 0.5, rel=1e-3
    )


def test_x_sin_x_is_learnt_well_and_is_not_linear():
    x = np.random.default_rng(0).uniform(-4, 4, (600, 1))
    y = (x * np.sin(x))[:, 0]
    fitted = MLPRegressor(
        hidden_layer_sizes=32, activation="tanh", solver="lbfgs", tol=1e-3, random_state=0
    ).fit(x[:300], y[:300])
    model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))
    for layer, weight, bias in zip(model[::2], fitted.coefs_, fitted.intercepts_, strict=True):
        layer.load_state_dict({"weight": torch.tensor(weight.T), "bias": torch.tensor(bias)})
    found = scalars(model, toys.loader(torch.tensor(x[300:]), torch.tensor(y[300:])), xai.SurrogateFidelity())
    assert 1 - found["fidelity/id/rmse_model"] ** 2 / y[300:].var() > 0.95
    assert abs(found["fidelity/id/linearity"]) < 0.05


class Wavy(nn.Module):
    def forward(self, x):
        return x[:, 0] + 0.5 * torch.sin(20 * x[:, 1])


def test_the_report_calls_out_equal_fidelity_with_a_reversed_gap():
    clean, tail = torch.randn(2, 800, 2, generator=torch.Generator().manual_seed(0))
    for labels, called_out in ((tail[:, 0], True), (Wavy()(tail), False)):
        shifts = {"tail": xai.Unpaired(toys.loader(tail, labels))}
        report = xai.evaluate(Wavy(), toys.loader(clean, Wavy()(clean)), [xai.SurrogateFidelity()], shifts)
        assert any("changes sign" in finding.text for finding in report.sections[0].findings) == called_out


def test_defaults_on_a_regressor_run_what_applies_and_name_the_columns():
    rows = torch.randn(64, 2, generator=torch.Generator().manual_seed(0)) + 5
    data = toys.loader(rows, Wavy()(rows))
    data.dataset.feature_names = ["income", "age"]
    with pytest.warns(UserWarning, match="was left out"):
        report = xai.evaluate(Wavy(), data, xai.default_callbacks(), {"t": xai.Transform(lambda x: x + 0.1)})
    assert [section.name for section in report.sections] == ["drift", "fidelity"]
    assert [note.split()[0] for note in report.notes] == ["Calibration", "SoftStability"]
    assert set(report.sections[0].grids[0].rows) == {"income", "age"}
    with pytest.raises(xai.NotApplicable, match="regressor"):
        xai.evaluate(Wavy(), data, [xai.Calibration()], {})


def test_a_ladder_becomes_grids_and_a_few_keys():
    audits = [xai.AttributionDrift(["saliency"]), xai.Calibration()]
    report = xai.evaluate(toys.cnn(), toys.image_loader(6), audits, xai.corruption_ladder())
    drift, found = report.sections[0], report.scalars()
    assert {stat.split for stat in drift.stats if stat.logged} == {
        "id",
        *(f"severity_{level}" for level in range(6)),
    }
    grid = next(grid for grid in drift.grids if grid.key == "ladder_iou")
    assert np.shape(grid.values) == (15, 6)
    assert grid.values[grid.rows.index("fog")][2] == found["drift/fog_2/saliency/iou"]
    assert found["drift/severity_5/saliency/iou"] == pytest.approx(np.mean(grid.values, 0)[5])
    assert found["drift/severity_0/saliency/iou"] > found["drift/severity_5/saliency/iou"]


def test_one_bad_condition_of_a_ladder_is_a_warning():
    images = toys.images(8)
    ladder = {f"{n}_{s}": xai.Paired(toys.loader(images), (n, s)) for n in "abcde" for s in range(1, 6)}
    ladder["a_5"] = xai.Paired(toys.loader(toys.images(8, seed=1)), ("a", 5))
    report = xai.evaluate(Square(), toys.loader(images), [xai.AttributionDrift(["saliency"])], ladder)
    assert [(f.level, '"a_5"' in f.text) for f in report.sections[0].findings] == [("warning", True)]
