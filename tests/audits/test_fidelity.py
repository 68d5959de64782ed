"""Drift, calibration and fidelity against closed forms and other libraries."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import Ridge as SklearnRidge
from sklearn.neural_network import MLPRegressor
from torch import nn

import lightning_xai as xai
from lightning_xai.audits.fidelity.ridge import Factored, Ridge
from tests.support import toys

pytestmark = pytest.mark.filterwarnings("ignore:No shifts were given")


def scalars(model, data, audit, shifts=None, **options):
    return xai.evaluate(model, data, [audit], shifts or {}, **options).scalars()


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


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def mlp(outputs=3):
    return nn.Sequential(nn.Linear(10, 8), nn.Tanh(), nn.Linear(8, outputs))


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


quick = settings(max_examples=40, deadline=None, derandomize=True)


@quick
@given(st.integers(4, 15), st.integers(1, 25), st.integers(0, 100))
def test_ridge_predicts_as_if_refitted_without_the_row(rows, width, seed):
    rng = np.random.default_rng(seed)
    design, twins = (torch.from_numpy(rng.normal(size=(rows, width)) + 3) for _ in range(2))
    targets = design[:, :1] * 2 + torch.from_numpy(rng.normal(size=(rows, 2)))
    factored = Factored(design)
    ridge, oracle = Ridge.fit([factored], targets), SklearnRidge(factored.held_out(targets)[0], solver="svd")
    others = [np.delete(np.arange(rows), row) for row in range(rows)]
    expected = [
        oracle.fit(design[kept], targets[kept]).predict(twins[[i]])[0] for i, kept in enumerate(others)
    ]
    np.testing.assert_allclose(ridge.predict(lambda level: twins, torch.arange(rows)), expected, atol=1e-5)
    whole = oracle.fit(design, targets).predict(twins)
    np.testing.assert_allclose(ridge.predict(lambda level: twins, torch.full((rows,), -1)), whole, atol=1e-5)


def test_one_outlier_does_not_choose_the_penalty():
    design = torch.from_numpy(np.random.default_rng(0).normal(size=(500, 2)))
    targets = design.sum(1, keepdim=True)
    design[0, 1], targets[0] = 300, 0
    assert Ridge.fit([Factored(design)], targets).weights[0].item() == pytest.approx(1, abs=0.1)
