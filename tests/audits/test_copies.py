"""Copies among the early-warning audit's samples."""

import numpy as np
import pytest
import torch
from torch import nn

import lightning_xai as xai
from lightning_xai.audits.warning.copies import originals
from tests.support import toys


@pytest.mark.parametrize(("distinct", "times", "noise"), [(200, 3, 0), (20, 30, 0), (120, 5, 0.02)])
def test_one_of_each_group_of_copies_is_kept(distinct, times, noise):
    rng, group = np.random.default_rng(0), np.arange(distinct * times) % distinct
    rows = rng.normal(size=(distinct, 12))[group] + noise * rng.normal(size=(len(group), 12))
    assert sorted(group[originals(rows)]) == list(range(distinct))


def test_independent_samples_are_all_kept_however_alike():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(600, 12))
    kinds = {
        "discrete": 1.0 * (rows > 1),
        "one column": rows[:, :1],
        "often blank": rows * (rng.random((600, 1)) < 0.7),
        "stuck": 0 * rows + 3,
        "tight classes": rows[rng.integers(15, size=600)] + 0.01 * rows,
    }
    assert [kind for kind, values in kinds.items() if not originals(values).all()] == []


def test_copies_raise_no_alarm_and_hide_no_shift():
    torch.manual_seed(0)
    model, found = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 3)), []

    def data(count, times=1, mean=0):
        return toys.loader(torch.randn(count, 10).repeat(times, 1) + mean, batch_size=1000)

    for _ in range(5):
        loaders = {"fresh": data(600), "copied": data(100, 6), "moved": data(600, mean=1)}
        shifts = {name: xai.Unpaired(loader) for name, loader in loaders.items()}
        with pytest.warns(UserWarning, match="750 of 900 clean samples"):
            scalars = xai.evaluate(model, data(150, 6), [audit := xai.EarlyWarning()], shifts).scalars()
        batch = audit.detector(model, torch.randn(20, 10).repeat(8, 1))
        found.append([batch.alarm, *(scalars[f"warning/{split}/alarm"] for split in ("id", *shifts))])
    *false, true = np.sum(found, 0)
    assert sum(false) <= 1
    assert true == 5
