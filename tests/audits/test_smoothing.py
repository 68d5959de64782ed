import itertools

import numpy as np
import pytest
import torch
from torch import nn

import lightning_xai as xai
from lightning_xai.audits.stability import smoothing
from lightning_xai.core.seeding import generator
from tests.support import toys


def problem(count=12, columns=8):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(columns, 32), nn.Tanh(), nn.Linear(32, 3, bias=False)).eval()
    rows = 3 * torch.randn(count, columns)
    return model, rows - rows.mean(0)


def test_shares_approach_the_expected_vote():
    model, rows = problem(columns=5)
    masks = torch.tensor(list(itertools.product([0.0, 1.0], repeat=5)))
    chance = 0.7 ** masks.sum(1) * 0.3 ** (5 - masks.sum(1))
    expected = chance @ nn.functional.one_hot(model(rows[:, None] * masks).argmax(2), 3).float()
    torch.testing.assert_close(xai.Smoothed(model, 0.7, votes=2000)(rows), expected, atol=0.04, rtol=0)


def test_keeping_everything_is_the_model_itself():
    model, rows = problem()
    assert torch.equal(xai.Smoothed(model, 1, votes=2)(rows).argmax(1), model(rows).argmax(1))


def test_an_input_gets_one_answer_in_any_batch_and_no_random_state_is_used():
    model, rows = problem()
    smoothed, state = xai.Smoothed(model, 0.5), torch.get_rng_state()
    assert torch.equal(smoothed(rows)[5:6], smoothed(rows[5:6]))
    assert not torch.equal(smoothed(rows), xai.Smoothed(model, 0.5, seed=1)(rows))
    assert torch.equal(state, torch.get_rng_state())


def test_images_lose_whole_patches():
    model, seen = toys.cnn(), []
    model.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    xai.Smoothed(model, 0.75, votes=50, patch_size=4)(torch.ones(1, 3, 16, 16))
    patches = nn.functional.avg_pool2d(torch.cat(seen).mean(1), 4)
    assert set(patches.unique().tolist()) == {0, 1} and abs(patches.mean() - 0.75) < 0.05


def test_one_output_is_two_classes_and_nan_stays_nan():
    torch.manual_seed(0)
    model, rows = nn.Linear(8, 1), problem()[1]
    rows[0] = torch.nan
    shares = xai.Smoothed(model)(rows)
    twin = xai.Smoothed(nn.Sequential(model, nn.Sigmoid()), output="probabilities")(rows)
    assert shares.shape == (12, 2) and shares[0].isnan().all() and torch.equal(shares[1:], twin[1:])


def test_the_wrapper_can_be_certified_and_audited():
    model, rows = problem()
    smoothed, selected = xai.Smoothed(model, 0.5, votes=9), (torch.arange(8) < 2).expand(12, 8)
    keep = torch.cat([selected[:1], (torch.eye(8, dtype=torch.bool) | selected[0])[2:]])
    classes = smoothed((rows[:, None] * keep).flatten(0, 1)).argmax(1).view(12, 7)
    expected = (classes == classes[:, :1]).float().mean(1)
    torch.testing.assert_close(xai.certify(smoothed, rows, selected, [1]).rate[:, 0], expected)
    labels = model(rows).argmax(1)
    report = xai.evaluate(
        smoothed, toys.loader(rows, labels), [xai.Calibration(), xai.SoftStability(["lime"])], shifts={}
    )
    accuracy = (smoothed(rows).argmax(1) == labels).float().mean()
    assert report.scalars()["calibration/id/accuracy"] == pytest.approx(float(accuracy))


@pytest.mark.parametrize("votes", [1, 16, 33])
def test_the_audit_gives_the_cost_beside_the_gain_as_brute_force_does(votes):
    model, rows = problem()
    labels = model(rows).argmax(1)
    audit = xai.SoftStability(["saliency"], radii=[2], smoothing=0.5, votes=votes)
    shifts = {"other": xai.Novel(toys.loader(rows[:2], labels[:2]))}
    report = xai.evaluate(model, toys.loader(rows, labels), [audit], shifts=shifts)
    selected = xai.explain(model, rows, "saliency").argsort(1, descending=True).argsort(1) < 2
    every = torch.tensor(list(itertools.product([False, True], repeat=8)))
    rates, right = [], []
    for i, (row, own) in enumerate(zip(rows, selected, strict=True)):
        masks = torch.tensor(smoothing.bernoulli_masks(8, 0.5, votes, generator(0, i, "smoothing")))
        classes = nn.functional.one_hot(model(row * (every[:, None] & masks)).argmax(2), 3).sum(1).argmax(1)
        near = classes[every[:, own].all(1) & (every.sum(1) <= 4)]
        rates.append(float((near == near[0]).float().mean()))
        right.append(bool(classes[-1] == labels[i]))
    found = report.samples.query("split == 'id' and explainer == 'saliency' and stat == 'smoothed_rate_r2'")
    np.testing.assert_allclose(found.sort_values("index")["value"], rates)
    scalars = report.scalars()
    assert scalars["stability/id/accuracy"] == 1
    assert scalars["stability/id/smoothed_accuracy"] == pytest.approx(np.mean(right))
    assert (
        "stability/other/smoothed_agreement" in scalars and "stability/other/smoothed_accuracy" not in scalars
    )
    assert any("and accuracy from 1.00" in finding.text for finding in report.sections[0].findings)


def test_smoothing_leaves_the_models_own_rates_alone_and_is_off_by_default():
    model, rows = problem(columns=16)
    loader = toys.loader(rows, toys.labels(12))
    plain = xai.evaluate(model, loader, [xai.SoftStability()], shifts={}).scalars()
    both = xai.evaluate(
        model, loader, [xai.SoftStability(smoothing=0.75, votes=5, mus=0.25)], shifts={}
    ).scalars()
    assert plain.items() < both.items() and not any("smoothed" in key or "mus" in key for key in plain)


@pytest.mark.parametrize("option", [{"smoothing": 0}, {"smoothing": 1.5}, {"votes": 0}])
def test_bad_settings_are_refused(option):
    for build in (xai.SoftStability, lambda **options: xai.Smoothed(toys.cnn(), **options)):
        with pytest.raises(ValueError, match=next(iter(option))):
            build(**{"smoothing": 0.5, **option})
