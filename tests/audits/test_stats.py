import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from torch import nn

import lightning_xai as xai
from lightning_xai.metrics import differences, maps
from tests.support import toys


class Itself(xai.Explainer):
    """The input as its own map, so that a test chooses the maps."""

    def attribute(self, probe, target):
        return probe.inputs.values


def run(images, shifts=None, audit=xai.AttributionStats):
    data = toys.loader(images, toys.labels(len(images)))
    return xai.evaluate(toys.cnn(), data, [audit([Itself()])], shifts=shifts or {})


def findings(report):
    return " ".join(finding.text for finding in report.sections[0].findings)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.integers(0, 9), min_size=2, max_size=12).filter(any), st.integers(0, 3))
def test_moments_equal_their_definitions_whatever_the_padding(values, padding):
    x = np.array(values, dtype=float)
    padded = torch.tensor([[*values, *[99] * padding]])
    found = maps.moments(padded, padded != 99)
    gini = np.abs(x[:, None] - x).sum() / (2 * (len(x) - 1) * x.sum())
    assert [value.item() for value in found.values()] == pytest.approx([x.mean(), x.var(), gini])


def test_layout_of_known_maps():
    even, centre = torch.ones(1, 32, 32), torch.zeros(1, 33, 33)
    centre[0, 16, 16] = 1
    assert maps.share(even, maps.border(even)).item() == 1 - 0.75**2
    assert (maps.centre_bias(even).item(), maps.centre_bias(centre).item()) == pytest.approx((0, 1), abs=1e-6)
    noise = maps.high_frequency(toys.images(20, (32, 32))[:, 0]).mean().item()
    assert noise == pytest.approx(1 - np.pi / 16, abs=0.03)
    assert maps.high_frequency(even.cumsum(1)).item() < 0.001


def test_edges_are_scipys_sobel():
    image = toys.images(1, (10, 20)).double()
    strength = sum(ndimage.sobel(c, axis, mode="nearest") ** 2 for c in image[0].numpy() for axis in (0, 1))
    assert (maps.edges(image)[0].numpy() == (strength > np.quantile(strength, 0.8))).all()


def test_pairing_finds_a_change_that_unrelated_samples_hide():
    images = toys.images(24) * torch.linspace(0.2, 1, 24).view(-1, 1, 1, 1)
    dimmed = toys.loader(images * 0.99, toys.labels(24))
    shifts = {"twins": xai.Paired(dimmed), "others": xai.Unpaired(dimmed), "same": xai.Transform(torch.clone)}
    report = run(images, shifts)
    p = {split: report.scalars()[f"stats/{split}/itself/p_value"] for split in shifts}
    assert p["twins"] < 1e-4 and p["others"] == p["same"] == 1
    assert 'On the "twins" split, itself maps differ' in findings(report)


def test_unrelated_data_of_another_size_is_tested_too():
    other = toys.loader(toys.images(16, (24, 20), seed=1) ** 4, toys.labels(16))
    report = run(toys.images(16), {"other": xai.Novel(other)})
    assert report.scalars()["stats/other/itself/p_value"] < 1e-4


@pytest.mark.parametrize("test", [differences.paired_p, differences.unpaired_p])
def test_seven_tests_at_once_keep_the_false_alarm_rate(test):
    draws = np.random.default_rng(0).normal(size=(100, 7, 2, 60))
    assert sum(differences.any_p([test(*pair) for pair in split]) < 0.05 for split in draws) <= 9


def test_the_mean_map_weighs_samples_alike_and_leaves_out_degenerate_ones():
    images = torch.zeros(3, 3, 16, 16)
    images[0, :, :8], images[1, :, :, :8] = 1, 100
    report = run(images)
    grids = {grid.key: grid for grid in report.sections[0].grids}
    assert np.array(grids["mean_map_itself"].values)[::8, ::8].tolist() == [[2, 1], [1, 0]]
    assert report.scalars()["stats/id/itself/degenerate"] == 1
    shares = np.bincount(toys.cnn()(images).argmax(1), minlength=3) / 3
    assert np.ravel(grids["predicted_classes"].values) == pytest.approx(shares)


def test_tables_get_no_spatial_statistics():
    rows = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
    report = xai.evaluate(
        nn.Linear(4, 1), toys.loader(rows, rows[:, 0]), [xai.AttributionStats([Itself()])], {}
    )
    assert set(report.table().stat) == {"mean", "variance", "sparsity", "degenerate"}
    assert report.scalars()["stats/id/itself/mean"] == pytest.approx(rows.abs().mean().item())


@pytest.mark.parametrize(
    "name, rows, columns", [("top left", 1, 1), ("top right", 1, 14), ("bottom left", 14, 1)]
)
def test_a_hot_corner_is_named(name, rows, columns):
    images = toys.images(12)
    images[:, :, rows, columns] = 30
    assert f"{name} corner" in findings(run(images))


def test_four_hot_corners_are_not_a_mark():
    images = toys.images(12)
    images[:, :, ::15, ::15] = 100
    assert "corner" not in findings(run(images))


def test_drifts_worst_examples_carry_their_causes():
    images = toys.images(3)
    images[0], images[1, :, 2:-2, 2:-2] = 0, 0
    report = run(images, {"mirror": xai.Transform(lambda x: x.flip(-1))}, xai.AttributionDrift)
    worst = {
        e.index: e.tags for e in report.sections[0].examples if (e.group, e.split) == ("worst", "mirror")
    }
    assert worst[0] == ["degenerate map"]
    assert "border dominance (itself: 100%, an even map 44%)" in worst[1]


def test_a_learnt_shortcut_is_found_only_in_the_model_that_learnt_it(data_root):
    shortcut = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/shortcut.py")))
    images, labels = shortcut.load(data_root, "test", 1100)
    found = []
    for inputs in (shortcut.marked(images, labels, "top right"), images):
        model = shortcut.train(inputs[100:], labels[100:], epochs=5)
        found.append(shortcut.corner_findings(shortcut.audit(model, images[:100], labels[:100], "top right")))
    assert found[0] and all("top right corner" in text for text in found[0])
    assert found[1] == []


def test_a_split_whose_maps_all_die_differs():
    report = run(toys.images(12), {"blank": xai.Transform(torch.zeros_like)})
    assert report.scalars()["stats/blank/itself/p_value"] < 0.01
    assert "share of degenerate maps: from 0 to 1" in findings(report)


def test_drift_does_not_praise_maps_that_are_the_same_for_every_sample():
    images = toys.images(1) + toys.images(12, seed=1) / 100
    report = run(
        images, {"mixed": xai.Transform(lambda x: x + toys.images(1, seed=2) / 50)}, xai.AttributionDrift
    )
    assert "no more alike than those of unrelated samples" in findings(report)
