import numpy as np
import pytest
import torch
from torch import nn

import lightning_xai as xai
from tests.support import toys
from tests.support.results import sentences
from tests.support.toys import Square

pytestmark = pytest.mark.filterwarnings("ignore:No shifts were given")


def scalars(model, data, audit, shifts=None, **options):
    return xai.evaluate(model, data, [audit], shifts or {}, **options).scalars()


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
    images = toys.images(16)
    ladder = {f"{n}_{s}": xai.Paired(toys.loader(images), (n, s)) for n in "abcde" for s in range(1, 6)}
    ladder["a_5"] = xai.Paired(toys.loader(toys.images(16, seed=1)), ("a", 5))
    report = xai.evaluate(Square(), toys.loader(images), [xai.AttributionDrift(["saliency"])], ladder)
    assert [(f.level, '"a_5"' in f.text) for f in report.sections[0].findings] == [("warning", True)]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_a_ladders_mean_is_compared_with_each_clean_sample():
    labels = torch.arange(400) % 2
    logits = torch.eye(2)[labels ^ (torch.arange(400) >= 300)]

    def spoilt(first, count):
        return toys.loader(
            torch.cat([logits[:first], -logits[first : first + count], logits[first + count :]]),
            labels,
            batch_size=400,
        )

    # No condition loses more than 3 answers, but at severity 5 each loses others.
    ladder = {
        f"{n}_{s}": xai.Paired(spoilt(3 * n * (s == 5), 3), (str(n), s))
        for n in range(5)
        for s in range(1, 6)
    }
    report = xai.evaluate(nn.Identity(), spoilt(0, 0), [xai.Calibration()], ladder)
    assert sentences(report)[0].startswith('Accuracy falls on the "severity_5" split:')


def test_a_ladder_does_not_average_p_values():
    shifts = dict(list(xai.corruption_ladder().items())[:25])
    found = xai.evaluate(
        toys.cnn(), toys.image_loader(12), [xai.AttributionStats(["saliency"])], shifts
    ).scalars()
    each = [found[f"stats/{name}/saliency/p_value"] for name, shift in shifts.items() if shift.severity == 5]
    assert found["stats/severity_5/saliency/p_value"] == pytest.approx(min(1, min(each) * len(each)))


def test_wiped_maps_on_one_condition_of_a_ladder_are_told():
    class Blank(xai.Corruption):
        def twin(self, probe):
            return probe.inputs.with_values(probe.inputs.values * 0)

    model = nn.Sequential(nn.Conv2d(3, 3, 16, bias=False), nn.Flatten(), nn.Tanhshrink())
    shifts = dict(list(xai.corruption_ladder().items())[:24]) | {"blank": Blank("contrast", 5)}
    report = xai.evaluate(model, toys.image_loader(4), [xai.AttributionDrift(["saliency"])], shifts)
    assert any(text.startswith('On the "blank" split, the shift wipes out') for text in sentences(report))
