import itertools
import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch import nn

import lightning_xai as xai
from lightning_xai.audits.stability import smoothing
from lightning_xai.audits.stability.plans import Guarantee
from lightning_xai.core.seeding import generator
from lightning_xai.metrics import subsets
from tests.support import toys

MANY = 10**9


def walk(plan, step):
    """Push probability through the plan a draw at a time, stopping by the call that the sampler makes.

    `step(drawn, agreed)` is the chance, under each true rate, that the next draw agrees.
    """
    alive, drawn, endings = {0: 1.0}, 0, []
    while alive:
        moved = {}
        for agreed, mass in alive.items():
            chance = step(drawn, agreed)
            moved[agreed] = moved.get(agreed, 0) + mass * (1 - chance)
            moved[agreed + 1] = mass * chance
        drawn, alive = drawn + 1, {}
        for agreed, mass in sorted(moved.items()):
            if plan.next_look(drawn, agreed) == drawn:
                endings.append((drawn, agreed / drawn, mass))
            else:
                alive[agreed] = mass
    return (np.array(column) for column in zip(*endings, strict=True))


def check_coverage(rates, estimates, mass, epsilon, delta, bias):
    np.testing.assert_allclose(mass.sum(0), 1)
    errors = estimates[:, None] - rates
    assert (mass * (np.abs(errors) <= epsilon + 1e-9)).sum(0).min() >= 1 - delta
    assert np.abs((mass * errors).sum(0)).max() < bias
    # SCA-hard is wrong when every draw agrees although more than a share epsilon does not.
    assert (mass[estimates == 1].sum(0) * (rates < 1 - epsilon - 1e-9)).max() <= delta


@pytest.mark.parametrize("sampling", ["sequential", "fixed"])
@pytest.mark.parametrize(("epsilon", "delta"), [(0.1, 0.1), (0.1, 0.01), (0.07, 0.05), (0.25, 0.3)])
def test_coverage_by_exact_summation(epsilon, delta, sampling):
    plan = Guarantee(epsilon, delta, sampling).plan(MANY)
    _, estimates, _ = walk(plan, lambda *_: 0.5)
    edges = np.unique(estimates)[:, None] + np.array([-1, 1]) * (epsilon + 3e-9)
    rates = np.concatenate([np.linspace(0, 1, 997), edges.ravel().clip(0, 1)])
    draws, estimates, mass = walk(plan, lambda *_: rates)
    check_coverage(rates, estimates, mass, epsilon, delta, bias=epsilon / 5)
    assert draws[estimates == 1].min() >= math.log(delta) / math.log(1 - epsilon)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(1, 256), st.sampled_from([(0.1, 0.1), (0.05, 0.05), (0.2, 0.01)]))
def test_coverage_without_replacement_by_exact_summation(sets, guarantee):
    plan, agreeing = Guarantee(*guarantee).plan(sets), np.arange(sets + 1)
    assert plan.population == sets
    _, estimates, mass = walk(plan, lambda drawn, agreed: ((agreeing - agreed) / (sets - drawn)).clip(0, 1))
    check_coverage(agreeing / sets, estimates, mass, *guarantee, bias=guarantee[0] / 5)


def test_the_sequential_rule_takes_far_fewer_draws_than_the_papers():
    rates = np.array([0.5, 0.9, 0.95, 1])
    draws, _, mass = walk(Guarantee(0.1, 0.1).plan(MANY), lambda *_: rates)
    assert (draws @ mass < [89, 44, 36, 28.5]).all()
    assert Guarantee(0.1, 0.1, "fixed").plan(MANY).looks == (150,)
    assert Guarantee(0.05, 0.05, "fixed").plan(MANY).looks == (738,)


def all_sets(count, radius):
    return [bits for bits in itertools.product([False, True], repeat=count) if sum(bits) <= radius]


@pytest.mark.parametrize(("count", "radius"), [(5, 1), (6, 3), (7, 2), (4, 9), (3, 0)])
def test_draws_are_uniform_over_all_sets(count, radius):
    sets = all_sets(count, radius)
    assert sorted(map(tuple, subsets.every(count, radius).tolist())) == sets
    assert subsets.count(count, radius) == len(sets)
    seen = Counter(
        map(tuple, subsets.draw(count, radius, 400 * len(sets), np.random.default_rng(0)).tolist())
    )
    assert sorted(seen) == sets
    assert len(sets) == 1 or stats.chisquare(list(seen.values())).pvalue > 0.01


def test_sizes_do_not_overflow_with_many_features():
    sizes = subsets.draw(3000, 3000, 400, np.random.default_rng(0)).sum(1)
    assert abs(sizes.mean() - 1500) < 5 and abs(sizes.std() - math.sqrt(750)) < 3


def problem(count=40, columns=14, chosen=3):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(columns, 32), nn.Tanh(), nn.Linear(32, 3, bias=False)).eval()
    return model, 3 * torch.randn(count, columns), torch.rand(count, columns).argsort(1) < chosen


def additions(selected, radius):
    """The selection itself comes first."""
    sets = torch.tensor(all_sets(int((~selected).sum()), radius))
    keep = selected.repeat(len(sets), 1)
    keep[:, ~selected] = sets
    return keep


@torch.no_grad()
def true_rates(model, rows, selected, radii):
    rates = torch.zeros(len(rows), len(radii))
    for i, (row, own) in enumerate(zip(rows, selected, strict=True)):
        keep = additions(own, max(radii))
        classes, added = model(row * keep).argmax(1), (keep & ~own).sum(1)
        rates[i] = torch.stack([(classes[added <= r] == classes[0]).float().mean() for r in radii])
    return rates


@pytest.mark.parametrize("sampling", ["sequential", "fixed"])
def test_soft_and_hard_certificates_against_brute_force(sampling):
    model, rows, selected = problem(120)
    radii = [0, 1, 2, 3, 5, 11, 50]
    truth, found = (
        true_rates(model, rows, selected, radii),
        xai.certify(model, rows, selected, radii, sampling=sampling),
    )
    errors = found.rate - truth
    assert truth[:, 2:].std() > 0.15
    assert found.exact[:, :2].all() and errors[found.exact].abs().max() < 1e-6
    assert found.samples[0, :2].tolist() == [1, 12]
    assert (errors.abs() > 0.1 + 1e-6).float().mean(0).max() <= 0.15
    assert errors.mean(0).abs().max() < 0.02
    assert torch.equal(found.prediction, model(rows * selected).argmax(1))
    assert found.hard[truth == 1].all() and found.hard[:, 2].any()
    assert (found.hard & (truth < 0.9)).float().mean(0).max() <= 0.1
    assert torch.equal(found.rate[:, -1], found.rate[:, -2])
    assert (found.samples[:, 3:] == 150).all() if sampling == "fixed" else found.samples.max() < 100


@pytest.mark.parametrize("keep", [0.125, 0.25, 0.375, 0.5])
def test_mus_against_brute_force(keep):
    model, rows, selected = problem(30, 8, 4)
    model[0].bias.data *= 6
    found = xai.certify(model, rows, selected, [1], mus=keep)
    for i, (row, own) in enumerate(zip(rows, selected, strict=True)):
        offsets = torch.tensor(generator(0, i, "mus").integers(64, size=8)) / 64
        masks = (offsets + (torch.arange(64)[:, None] + 0.5) / 64) % 1 < keep
        kept = additions(own, 4)
        shares = nn.functional.one_hot(model(row * (kept[:, None] & masks)).argmax(2), 3).float().mean(1)
        first, second = shares[0].topk(2).values
        assert found.mus_radius[i] == pytest.approx(float(first - second) / (2 * keep))
        assert found.mus_prediction[i] == shares[0].argmax()
        assert (shares.argmax(1)[(kept & ~own).sum(1) < found.mus_radius[i]] == shares[0].argmax()).all()
    assert found.mus_radius.max() > 0.75 / (2 * keep)
    assert (smoothing.mus_masks(9, keep, np.random.default_rng(0)).mean(0) == keep).all()


def test_patches_of_an_uneven_grid_are_masked_with_zero():
    class Corner(nn.Module):
        def forward(self, images):
            return torch.stack([torch.full_like(images[:, 0, 0, 0], 0.5), images[:, 0, -1, -1]], 1)

    selected = torch.zeros(1, 3, 3, dtype=torch.bool)
    selected[0, 0] = True
    found = xai.certify(Corner(), torch.ones(1, 3, 10, 10), selected, [1, 2])
    assert found.rate[0].tolist() == pytest.approx([6 / 7, 16 / 22])


def test_batches_are_full_and_no_mask_is_seen_twice():
    model, rows, selected = problem(columns=30, chosen=8)
    calls = []
    model.register_forward_pre_hook(lambda _, args: calls.append(args[0]))
    found = xai.certify(model, rows, selected, [1, 2, 8, 22, 30], chunk_size=32)
    seen = torch.cat([call for call in calls if (call == 0).any()])
    sizes = torch.tensor([len(call) for call in calls])
    assert len(seen.unique(dim=0)) == len(seen) < found.samples[:, :4].sum() * 1.02
    assert sizes.max() == 32 and sizes[sizes == 32].sum() > 0.95 * sizes.sum()


def test_a_certificate_depends_on_the_seed_and_on_nothing_else():
    model, rows, selected = problem(6)
    whole = xai.certify(model, rows, selected, [2, 5])
    part = xai.certify(model, rows[:3], selected[:3], [5, 2], chunk_size=3)
    assert torch.equal(whole.rate[:3], part.rate.flip(1)) and torch.equal(
        whole.samples[:3], part.samples.flip(1)
    )
    assert not torch.equal(whole.rate, xai.certify(model, rows, selected, [2, 5], seed=1).rate)


def test_non_finite_outputs_certify_nothing():
    model, rows, selected = problem(3)
    rows[1] = torch.nan
    found = xai.certify(model, rows, selected, [1, 5], mus=0.25)
    assert found.rate.isnan().all(1).tolist() == found.mus_radius.isnan().tolist() == [False, True, False]
    assert not found.hard[1].any()


def test_everything_or_nothing_selected():
    model, rows, selected = problem(3)
    assert xai.certify(model, rows, torch.ones_like(selected), [3]).rate.eq(1).all()
    nothing = torch.zeros_like(selected)
    torch.testing.assert_close(
        xai.certify(model, rows, nothing, [1]).rate, true_rates(model, rows, nothing, [1])
    )


@pytest.mark.parametrize(
    "option",
    [{"radii": []}, {"radii": [-1]}, {"epsilon": 0}, {"delta": 1}, {"sampling": "all"}, {"mus": 0.3}],
)
def test_bad_settings_are_refused_at_once(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        xai.SoftStability(**option)
    with pytest.raises(ValueError, match=next(iter(option))):
        xai.certify(*problem(2), **{"radii": [1], **option})


def test_the_audit_reports_each_samples_certificate():
    model, rows, _ = problem(16, 12)
    rows = rows - rows.mean(0)
    audit = xai.SoftStability(["saliency"], radii=[1, 5], sampling="fixed", mus=0.25)
    report = xai.evaluate(model, toys.loader(rows, toys.labels(16)), [audit], shifts={})
    table = report.samples.query("explainer == 'saliency'").pivot(
        index="index", columns="stat", values="value"
    )
    selected = xai.explain(model, rows, "saliency").argsort(1, descending=True).argsort(1) < 3
    expected = xai.certify(model, rows, selected, [1, 5], sampling="fixed", mus=0.25)
    np.testing.assert_allclose(table["rate_r1"], true_rates(model, rows, selected, [1])[:, 0])
    np.testing.assert_allclose(table["rate_r5"], expected.rate[:, 1])
    np.testing.assert_allclose(table["mus_radius"], expected.mus_radius)
    np.testing.assert_array_equal(table["mus_hard_r1"], expected.mus_radius > 1)
    np.testing.assert_array_equal(table["hard_r1"], expected.hard[:, 0])
    np.testing.assert_array_equal(table["sufficiency"], expected.prediction == model(rows).argmax(1))
    assert table[["draws_r1", "exact_r1", "draws_r5", "exact_r5"]].iloc[0].tolist() == [10, 1, 150, 0]
    scalars = report.scalars()
    assert scalars["stability/id/saliency/rate_r5"] == pytest.approx(table["rate_r5"].mean())
    assert "stability/id/random/hard_r5" in scalars and not any("draws" in key for key in scalars)
    (curve,) = [curve for curve in report.sections[0].curves if curve.key == "soft_and_hard"]
    assert len(curve.series) == 3


def test_an_audit_whose_maps_are_all_constant_counts_them():
    model = toys.cnn()
    model[0].weight.data.zero_()
    audit = xai.SoftStability(["saliency"], control=False, smoothing=0.5, votes=3, mus=0.5)
    scalars = xai.evaluate(model, toys.image_loader(2), [audit], shifts={}).scalars()
    assert scalars["stability/id/saliency/degenerate"] == 2 and not any("rate_r" in key for key in scalars)
