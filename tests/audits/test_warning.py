import copy
import json

import lightning as L
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from scipy import fft, spatial, stats
from sklearn.metrics import roc_auc_score, roc_curve
from torch import nn
from torch.utils.data import DataLoader

import lightning_xai as xai
from lightning_xai.audits.warning import novelty
from lightning_xai.audits.warning.detector import HEADER
from lightning_xai.audits.warning.scorer import SCORE, Scorer
from lightning_xai.metrics import spectrum
from tests.support import toys
from tests.support.results import sentences, values

DARK = {"dark": xai.Transform(lambda x: x * 0.5)}


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def mlp(outputs=3):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, outputs)
    ).eval()


def table(count=120):
    return toys.loader(normal(count, 5).float(), toys.labels(count), batch_size=32)


def audited(model, data, shifts=DARK, adapter=None, **options):
    audit = xai.EarlyWarning(**options)
    xai.evaluate(model, data, [audit], shifts=shifts, adapter=adapter)
    return audit


def scores(audit, split):
    rows = audit.report.samples.query("audit == 'warning' and split == @split and stat == 'score'")
    return rows.dropna(subset="value").set_index("index")["value"]


@pytest.mark.parametrize(("count", "width"), [(40, 6), (8, 20)])
def test_distances_equal_a_direct_solve_and_a_refit_without_the_row(count, width):
    rows, new = normal(count, width) @ normal(width, width, seed=1), normal(3, width, seed=2)
    fit = novelty.Gaussian.fit(rows)

    def distance(points, to):
        centred = (to - to.mean(0)) / rows.std(0)
        scatter = centred.T @ centred + count * fit.ridge * torch.eye(width)
        away = (points - to.mean(0)) / rows.std(0)
        return (away * torch.linalg.solve(scatter / len(to), away.T).T).sum(1)

    torch.testing.assert_close(fit.whiten(new)[1], distance(new, rows))
    refitted = torch.cat([distance(rows[[i]], rows[torch.arange(count) != i]) for i in range(count)])
    torch.testing.assert_close(fit.left_out(rows) * (count - 1) / count, refitted)


def test_neighbour_distances_equal_a_trees():
    bank, rows = normal(30, 4), normal(5, 4, seed=1)
    tree = spatial.KDTree(bank)
    assert np.allclose(novelty.neighbour_distance(rows, bank), tree.query(rows, [5])[0][:, 0])
    assert np.allclose(novelty.neighbour_distance(bank, bank, own=True), tree.query(bank, [6])[0][:, 0])


def test_the_spectrum_is_scipys_cosine_transform():
    image = normal(1, 1, 8, 8)
    sizes = np.abs(fft.dctn(image[0, 0].numpy(), norm="ortho"))
    floor = spectrum.FLOOR * image.numpy().std() + 1e-6
    found = spectrum.texture(image).reshape(5, 5)
    assert found[1, 4] == pytest.approx(np.log(sizes[1:3, 7].mean() + floor))
    assert spectrum.texture(torch.zeros(2, 3, 4, 5)).isfinite().all()


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.lists(st.integers(0, 8), min_size=3, max_size=30))
def test_conformal_p_values_are_valid_for_any_exchangeable_scores(values):
    values = torch.tensor(values).double()
    others = [values[torch.arange(len(values)) != i].sort().values for i in range(len(values))]
    p = torch.cat([novelty.conformal(values[[i]], rest) for i, rest in enumerate(others)])
    assert all((p <= level).double().mean() <= level + 1e-12 for level in p)
    rising = novelty.surprise(torch.linspace(-1, 12, 40).double(), others[0])
    assert rising.isfinite().all() and (rising.diff() >= 0).all() and rising[-1] > rising[-2]


def test_false_alarms_and_split_p_values_hold_on_wide_heavy_tailed_data():
    def draw(count, seed):
        rows = normal(count, 60, seed=seed).exp()
        return {"input": rows[:, :50], "final_attributions": rows[:, 50:], "msp": rows[:, :1].round()}

    flagged, p_values = [], []
    for trial in range(300):
        scorer = Scorer.fit(draw(20, 3 * trial), draw(39, 3 * trial + 1))
        found, sketch = scorer.score(draw(25, 3 * trial + 2))
        flagged.append((scorer.p_values(found[SCORE]) <= 0.05).double().mean())
        p_values.append(scorer.shift_p_value(sketch))
    assert np.mean(flagged) == pytest.approx(0.05, abs=0.01)
    assert stats.kstest(p_values, "uniform").pvalue > 0.01
    assert np.mean(np.array(p_values) <= 0.05) <= 0.075


def test_the_split_test_finds_a_shift_too_small_for_single_samples():
    scorer = Scorer.fit({"input": normal(500, 30)}, {"input": normal(500, 30, seed=1)})
    found, sketch = scorer.score({"input": normal(256, 30, seed=2) + 0.12})
    assert (scorer.p_values(found[SCORE]) <= 0.05).double().mean() < 0.12
    assert scorer.shift_p_value(sketch) == 0.001


def test_one_wild_clean_sample_does_not_blind_a_view():
    clean = normal(200).square().sort().values
    spoilt = torch.cat([clean[:-1], torch.tensor([1e12])])
    far = torch.tensor([30.0]).double()
    assert novelty.surprise(far, spoilt) == novelty.surprise(far, clean) > 10


def test_the_audits_rates_hold_over_seeds_where_twins_equal_the_clean_samples():
    same = {"same": xai.Transform(torch.clone)}
    runs = [
        audited(mlp(), table(300), same, false_alarm_rate=0.2, seed=s).report.scalars() for s in range(30)
    ]
    assert np.mean([run["warning/id/flagged"] for run in runs]) == pytest.approx(0.2, abs=0.03)
    assert stats.kstest([run["warning/same/p_value"] for run in runs], "uniform").pvalue > 0.01
    assert all(run["warning/same/auroc"] == pytest.approx(0.5) for run in runs)


@pytest.mark.parametrize("build", [toys.cnn, toys.vit])
def test_images_report_unseen_samples_and_the_saved_detector_agrees(build):
    model, novel = build(), toys.images(10, seed=1).round()
    shifts = DARK | {"novel": xai.Novel(toys.loader(novel))}
    audit = audited(model, toys.image_loader(90), shifts)
    found, clean = audit.report.scalars(), scores(audit, "id")
    assert len(clean) == 30 and list(scores(audit, "dark").index) == list(clean.index)
    assert found["warning/dark/auroc"] == pytest.approx(
        roc_auc_score([0] * 30 + [1] * 30, [*clean, *scores(audit, "dark")])
    )
    assert found["warning/novel/flagged"] == found["warning/novel/caught"] == found["warning/dark/alarm"] == 1
    with torch.no_grad():
        doubt = -model(torch.cat([toys.images(90)[list(clean.index)], novel])).double().softmax(1).amax(1)
    assert found["warning/novel/auroc_msp"] == pytest.approx(roc_auc_score([0] * 30 + [1] * 10, doubt))

    audit.detector.save("detector.safetensors")
    with torch.inference_mode():
        verdict = xai.Detector.load("detector.safetensors")(model.train(), toys.images(90)[list(clean.index)])
    assert np.allclose(verdict.score, clean, atol=0.01) and model.training
    assert verdict.flagged.double().mean() == pytest.approx(found["warning/id/flagged"])
    assert verdict.p_value == pytest.approx(found["warning/id/p_value"], abs=0.003)


def test_results_do_not_depend_on_batches_or_on_other_audits():
    alone = audited(toys.cnn(), toys.image_loader(150))
    shared = xai.EarlyWarning(chunk_size=7)
    audits = [xai.AttributionDrift(["saliency", "grad_cam"], max_samples=70), shared]
    xai.evaluate(toys.cnn(), toys.image_loader(150, batch_size=11), audits, shifts=DARK)
    for split in ("id", "dark"):
        assert np.allclose(scores(shared, split), scores(alone, split), rtol=1e-3, atol=0.01)


def test_past_the_cap_further_samples_are_reported(monkeypatch):
    monkeypatch.setattr("lightning_xai.audits.warning.audit.MAX_PART", 25)
    audit = audited(mlp(), table(200))
    assert len(scores(audit, "id")) == len(scores(audit, "dark")) == 150
    assert audit.detector.scorer.held_out == 25


def test_a_ladder_logs_the_share_of_alarms_and_no_mean_of_p_values():
    ladder = dict(list(xai.corruption_ladder().items())[:25])
    section = audited(toys.cnn(), toys.image_loader(60), ladder).report.sections[0]
    logged = {stat.path for stat in section.stats if stat.logged}
    assert "severity_5/alarm" in logged and "severity_5/p_value" not in logged


def test_a_regressor_has_no_softmax_rival():
    data = toys.loader(normal(120, 5).float(), normal(120).float())
    found = audited(mlp(1), data, {"far": xai.Transform(lambda x: x + 5)}).report.scalars()
    assert found["warning/far/auroc"] > 0.99 and "warning/far/auroc_msp" not in found


def test_text_scores_ignore_padding():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.DistilBertConfig(vocab_size=50, dim=16, n_layers=2, n_heads=2, hidden_dim=32)
    model = transformers.DistilBertForSequenceClassification(config).eval()
    mask = (torch.arange(9) < torch.randint(3, 10, (60, 1))).long()
    batch = {"input_ids": torch.randint(1, 50, (60, 9)) * mask, "attention_mask": mask}
    rows = [{name: value[i] for name, value in batch.items()} | {"labels": i % 2} for i in range(60)]
    detector = audited(model, DataLoader(rows, batch_size=8), {}).detector
    padded = {name: nn.functional.pad(value, (0, 7)) for name, value in batch.items()}
    assert set(detector.readers) == {"inner", "final"}
    assert np.allclose(detector(model, batch).score, detector(model, padded).score, atol=0.02)


def test_a_model_without_gradients_is_read_from_outside():
    class Opaque(nn.Linear):
        def forward(self, x):
            return super().forward((x > 0).float())

    with pytest.warns(UserWarning, match="only inputs and outputs"):
        audit = audited(model := Opaque(5, 3), table())
    assert audit.detector(model, normal(20, 5).float() + 9).flagged.all()


def test_few_samples_give_a_note_and_no_false_promise():
    with pytest.warns(UserWarning, match="at least 57"):
        assert audited(mlp(), table(12)).report.scalars()["warning/dark/flagged"] == 0
    with pytest.warns(UserWarning, match="at least 6 different finite"):
        audit = audited(mlp(), table(5))
    assert not audit.report.scalars()
    with pytest.raises(RuntimeError, match="No detector"):
        _ = audit.detector


def test_non_finite_samples_are_left_out_of_the_audit_and_flagged_by_the_detector():
    rows = normal(120, 5).float()
    rows[::10, 0] = torch.nan
    audit = audited(mlp(), toys.loader(rows, toys.labels(120)))
    assert audit.report.scalars()["warning/id/non_finite"] == 12
    verdict = audit.detector(mlp(), rows[:12])
    assert verdict.score.isinf().nonzero().flatten().tolist() == [0, 10] and verdict.flagged[[0, 10]].all()
    assert audit.detector(mlp(), rows[::10]).alarm


def test_a_detector_refuses_other_weights_inputs_and_files():
    detector, rows = audited(mlp(), table(), save_to="a/d.safetensors").detector, torch.zeros(2, 5)
    nudged, swapped = mlp(), mlp()
    nudged[2].weight.data[3, 3] += 1e-6
    swapped[4].weight.data = swapped[4].weight.data.flip(0)
    for other in (nudged, swapped, mlp(2)):
        with pytest.raises(ValueError, match="other weights"):
            detector(other, rows)
    with pytest.raises(ValueError, match=r"shape \(5,\), and each of these has \(4,\)"):
        detector(mlp(), rows[:, :4])
    save_file(mlp().state_dict(), "weights.safetensors")
    torch.save(rows, "pickle.pt")
    for path in ("weights.safetensors", "pickle.pt"):
        with pytest.raises(ValueError, match="not a saved detector"):
            xai.Detector.load(path)
    with safe_open("a/d.safetensors", "pt") as file:
        header = json.loads(file.metadata()[HEADER]) | {"format": 2}
    save_file(load_file("a/d.safetensors"), "newer.safetensors", {HEADER: json.dumps(header)})
    with pytest.raises(ValueError, match="format 2"):
        xai.Detector.load("newer.safetensors")


def test_a_detector_asks_for_the_forward_function_that_it_was_fitted_with():
    adapter = xai.Adapter(forward=lambda model, x: model(2 * x))
    detector = audited(mlp(), table(), adapter=adapter).detector
    with pytest.raises(ValueError, match="Pass that `adapter`"):
        detector(mlp(), torch.zeros(2, 5))
    assert detector(mlp(), torch.full((2, 5), 9.0), adapter=adapter).flagged.all()


@pytest.mark.parametrize("rate", [0, 5, "0.05", float("nan")])
def test_a_bad_rate_is_refused(rate):
    with pytest.raises(ValueError, match="false_alarm_rate"):
        xai.EarlyWarning(rate)


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Linear(8, 3))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.usefixtures("no_page")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_fit_leaves_a_detector_for_the_final_weights(precision):
    model, audit = Classifier(), xai.EarlyWarning(shifts=DARK, save_to="d.safetensors")
    untrained = copy.deepcopy(model)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(accelerator="cpu", max_epochs=2, callbacks=[audit], precision=precision, **quiet)
    trainer.fit(model, table(), table())
    assert {"val_warning/id/flagged", "val_warning/dark/p_value"} <= set(trainer.callback_metrics)
    detector, clean = xai.Detector.load("d.safetensors"), scores(audit, "id")
    assert np.allclose(detector(model, normal(120, 5).float()[list(clean.index)]).score, clean, atol=0.01)
    with pytest.raises(ValueError, match="other weights"):
        detector(untrained, torch.zeros(2, 5))


pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_the_early_warning_draws_the_roc_curve_of_its_scores():
    shifts = {"wide": xai.Unpaired(toys.loader(1.5 * torch.randn(40, 5)))}
    report = xai.evaluate(mlp(), table(90), [xai.EarlyWarning()], shifts)
    (curve,) = (curve for curve in report.sections[0].curves if curve.key == "roc")
    clean, wide = (
        scores[np.isfinite(scores)] for scores in (values(report, s, "score") for s in ("id", "wide"))
    )
    false, true, _ = roc_curve([0] * len(clean) + [1] * len(wide), [*clean, *wide], drop_intermediate=False)
    assert curve.series[0].y == pytest.approx([true[false <= x].max() for x in curve.series[0].x])
    # Settings decide whether two runs can be compared, so they hold nothing that depends on the model.
    assert "layers" not in report.sections[0].settings


def test_a_detector_with_too_few_samples_is_not_blamed_for_missing_failures():
    shifts = {"new": xai.Novel(table(20))}
    report = xai.evaluate(mlp(), table(30), [xai.EarlyWarning()], shifts)
    assert not any("unflagged" in text for text in sentences(report))
    assert any("too few to flag" in text for text in sentences(report))
