"""The fix that an error offers, taken as it is written, gives the number of plain torch."""

import re
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset, TensorDataset

import lightning_xai as xai
from lightning_xai.engine.datasets import check_numbering


class Calls(nn.Module):
    def __init__(self, net, before=lambda x: x):
        super().__init__()
        self.net, self.before = net, before

    def forward(self, x):
        return self.net(self.before(x))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def scalars(model, x, y, adapter=None, audit=None, shifts=None):
    audits = [audit or xai.Calibration()]
    return xai.evaluate(model, [(x, y)], audits, shifts or {}, adapter, progress=False).scalars()


def offered(error, start, **names):
    """The value of the line in backticks that starts so."""
    line = re.search(f"`({re.escape(start)}[^`]*)`", str(error.value))[1]
    return eval(line.split("=", 1)[1], {"Adapter": xai.Adapter, **names})


def test_a_regressor_with_more_outputs_than_labels():
    model, x, y = nn.Linear(6, 2), torch.randn(48, 6), torch.randn(48)
    with pytest.raises(ValueError, match="Pick the outputs") as error:
        scalars(model, x, y, xai.Adapter(task="regression"), xai.SurrogateFidelity())
    found = scalars(model, x, y, offered(error, "adapter="), xai.SurrogateFidelity())
    assert found["fidelity/id/rmse_model"] == pytest.approx(F.mse_loss(model(x)[:, 0], y).item() ** 0.5)


def test_one_label_of_several():
    model, x, y = nn.Linear(6, 3), torch.randn(48, 6), torch.randint(2, (48, 3)).float()
    with pytest.raises(ValueError, match="Several labels") as error:
        scalars(model, x, y)
    found = scalars(model, x, y, offered(error, "adapter=Adapter(forward", k=2))
    wanted = F.binary_cross_entropy_with_logits(model(x)[:, 2], y[:, 2])
    assert found["calibration/id/nll"] == pytest.approx(wanted.item())


def test_a_normalisation_for_pixels_up_to_255():
    net, pixels, y = (
        nn.Sequential(nn.Flatten(), nn.Linear(192, 3)),
        torch.rand(8, 3, 8, 8),
        torch.arange(8) % 3,
    )
    shifts = {"dull": xai.Corruption("contrast", 3)}
    model, x = Calls(net, lambda x: (58 * x + 120) / 255), (255 * pixels - 120) / 58
    with pytest.raises(ValueError, match=r"with mean \(120.0,\).*divide .* by 255"):
        scalars(model, x, y, xai.Adapter(mean=120, std=58), shifts=shifts)
    found = scalars(model, x, y, xai.Adapter(mean=120 / 255, std=58 / 255), shifts=shifts)
    wanted = scalars(net, pixels, y, shifts=shifts)
    assert found["calibration/dull/nll"] == pytest.approx(wanted["calibration/dull/nll"], rel=1e-5)


def test_shifted_folders_with_a_class_of_their_own():
    clean, shifted = SimpleNamespace(class_to_idx={"a": 0, "b": 1}), TensorDataset(torch.zeros(2))
    shifted.classes, shifted.class_to_idx = ["b", "c"], {"b": 0, "c": 1}
    with pytest.raises(ValueError, match="Subset") as error:
        check_numbering("other", DataLoader(Subset(shifted, [0, 1])), SimpleNamespace(dataset=clean))
    renumber = offered(error, "shifted.target_transform", clean=clean, shifted=shifted)
    assert [renumber(0), renumber(1)] == [1, -1]


def test_a_text_model_that_takes_only_ids():
    table, head = nn.Embedding(20, 6, padding_idx=0), nn.Linear(6, 3)
    model, ids = Calls(head, lambda ids: table(ids).sum(1)), torch.randperm(19)[:18].view(3, 6) + 1
    model.table = table
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    with pytest.raises(xai.NotApplicable, match="takes only ids") as error:
        xai.explain(model, inputs, "kernel_shap", 0)
    adapter = xai.Adapter(forward=offered(error, "forward=", pad_id=0))
    found = xai.explain(model, inputs, xai.KernelShap(samples=128), 0, adapter=adapter)
    assert torch.allclose(found, table(ids) @ head.weight[0], atol=1e-4)
    gradient = xai.explain(model, inputs, "saliency", 0, adapter=adapter)
    assert torch.allclose(gradient, head.weight[0].abs().expand(3, 6, 6))


def test_a_model_that_scales_by_its_batch_whose_first_sample_sets_the_scale():
    model, x, y = Calls(nn.Linear(6, 3), lambda x: x / x.abs().max()), torch.randn(8, 6), torch.arange(8) % 3
    x[0] *= 10
    with pytest.raises(xai.NotApplicable, match="chunk_size=1"):
        scalars(model, x, y)
    found = scalars(model, x, y, audit=xai.Calibration(chunk_size=1))
    wanted = F.cross_entropy(torch.cat([model(row[None]) for row in x]), y)
    assert found["calibration/id/nll"] == pytest.approx(wanted.item())


def test_a_transform_of_a_lone_input_is_not_told_to_change_another():
    ids, shifts = torch.randint(1, 20, (8, 6)), {"doubled": xai.Transform(lambda ids: 2 * ids)}
    with pytest.raises(ValueError, match="Keep to those"):
        scalars(nn.Sequential(nn.Embedding(20, 1), nn.Flatten()), ids, torch.arange(8) % 6, shifts=shifts)
