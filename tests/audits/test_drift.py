import captum.attr
import numpy as np
import pytest
import torch
from captum import attr
from scipy import ndimage, stats

import lightning_xai as xai
from lightning_xai.audits.drift import causes
from lightning_xai.metrics import maps
from tests.support import toys
from tests.support.results import values
from tests.support.toys import Square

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


@pytest.mark.parametrize(("kept", "levels"), [(1.0, ["ok"]), (0.0, ["warning", "warning"])])
def test_maps_that_a_shift_wipes_out_are_not_said_to_survive(kept, levels):
    shifts = {"same": xai.Transform(torch.neg), "scaled": xai.Transform(lambda x: kept * x)}
    report = xai.evaluate(
        Square(), toys.loader(toys.images(12)), [xai.AttributionDrift(["saliency"])], shifts
    )
    assert [finding.level for _, finding in report.findings()] == levels


def test_a_wiped_map_counts_as_no_overlap_and_an_unknown_one_is_left_out():
    clean = toys.images(10)
    twins = clean.clone()
    twins[:4], twins[4], clean[5] = 0, torch.nan, 0
    shifts = {"t": xai.Paired(toys.loader(twins))}
    table = xai.evaluate(Square(), toys.loader(clean), [xai.AttributionDrift(["saliency"])], shifts).table()
    rows = table.query("split == 't'").set_index("stat")
    for stat in ("iou", "pearson", "spearman", "iou_held", "wiped"):
        assert (rows.value[stat], rows.n[stat]) == pytest.approx((0.5, 8))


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


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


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


def test_each_cause_is_tagged_alone():
    image, blob = torch.zeros(3, 32, 32), torch.hann_window(32)[:, None] * torch.hann_window(32)
    image[:, 10:22, 10:22] = 1
    outline = ndimage.gaussian_filter(maps.edges(image[None])[0].float().numpy(), 1)
    cases = {
        "": 1 + blob,
        "border dominance": (1 - blob) ** 16,
        "edge dominance": torch.from_numpy(outline),
        "high-frequency texture": toys.images(1, (32, 32))[0, 0],
    }
    for cause, magnitude in cases.items():
        assert "".join(tag.split(" (")[0] for tag in causes("x", magnitude, image)) == cause
