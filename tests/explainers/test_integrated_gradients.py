import pytest
import torch
from captum import attr
from torch import nn

import lightning_xai as xai
from tests.support import toys


@pytest.mark.parametrize("make", [toys.cnn, toys.vit])
def test_integrated_gradients_match_captum(make):
    model, images, target = make(), toys.images(), toys.labels()
    expected = attr.IntegratedGradients(model).attribute(images, 0.25, target, n_steps=20)
    found = xai.explain(model, images, xai.IntegratedGradients(20, baseline=0.25), target)
    torch.testing.assert_close(found, expected.float(), atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize(("make", "tolerance"), [(toys.cnn, 0.05), (toys.vit, 0.005)])
def test_default_steps_are_near_the_converged_integral(make, tolerance):
    model, images, target = make(), toys.images(2), toys.labels(2)
    expected = attr.IntegratedGradients(model).attribute(images, target=target, n_steps=256)
    found = xai.explain(model, images, "integrated_gradients", target)
    assert (found - expected).norm() / expected.norm() < tolerance


def test_a_rough_smooth_path_gets_more_steps():
    class Ripple(nn.Module):
        def forward(self, x):
            return torch.sin(x).sum(1)

    rows = torch.tensor([[0.5, 1.0], [70.0, 80.0]])
    torch.testing.assert_close(
        xai.explain(Ripple(), rows, "integrated_gradients"), rows.sin(), atol=1e-3, rtol=0
    )


def test_integrated_gradients_are_chunked():
    def refuse(module, args):
        assert len(args[0]) <= 8

    model, images, method = toys.cnn(), toys.images(), xai.IntegratedGradients(256)
    whole = xai.explain(model, images, method)
    model.register_forward_pre_hook(refuse)
    torch.testing.assert_close(xai.explain(model, images, method, chunk_size=8), whole)


def test_integrated_gradients_in_bf16_stay_near_float32_on_a_transformer():
    model, images, target = toys.vit(), toys.images(2), toys.labels(2)
    full, reduced = (
        xai.explain(model, images, "integrated_gradients", target, precision=p) for p in ("32", "bf16")
    )
    assert 0 < (reduced - full).norm() / full.norm() < 0.02


def test_integrated_gradients_leave_bf16_where_it_spoils_the_gradient():
    torch.manual_seed(0)
    # Rounding decides which of two nearly equal inputs is the larger.
    model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.MaxPool1d(2), nn.Linear(32, 3))
    nn.init.eye_(model[0].weight)
    rows = 1 + torch.rand(4, 64) * 1e-3
    full, reduced = (xai.explain(model, rows, "integrated_gradients", 0, precision=p) for p in ("32", "bf16"))
    torch.testing.assert_close(reduced, full)


pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
