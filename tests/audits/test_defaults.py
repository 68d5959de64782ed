import pytest
import torch
from torch import nn

import lightning_xai as xai
from tests.support import toys

pytestmark = pytest.mark.filterwarnings("ignore:No shifts were given")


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


class Wavy(nn.Module):
    def forward(self, x):
        return x[:, 0] + 0.5 * torch.sin(20 * x[:, 1])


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
