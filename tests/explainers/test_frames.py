"""Layer maps of a model that flips or crops are those of the bare network, put back by hand."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lightning_xai as xai
from lightning_xai.metrics.maps import resize
from tests.support import toys
from tests.support.maps import TARGET


class Viewed(nn.Module):
    def __init__(self, net, *views):
        super().__init__()
        self.net, self.views = net, views

    def forward(self, x):
        return sum(self.net(view(x)) for view in self.views)


def standardised(x):
    return (x - x.mean((1, 2, 3), keepdim=True)) / x.std((1, 2, 3), keepdim=True)


# The size of the image, what the model does to it, and the reverse.
VIEWS = {
    "flip": (16, lambda x: x.flip(3), lambda maps: maps.flip(3)),
    "turn": (16, lambda x: x.rot90(1, (2, 3)), lambda maps: maps.rot90(-1, (2, 3))),
    "crop": (24, lambda x: x[:, :, 2:18, 8:], lambda maps: F.pad(maps, (8, 0, 2, 6))),
    "standardised_flip": (16, lambda x: standardised(x).flip(2), lambda maps: maps.flip(2)),
    "standardised": (16, standardised, lambda maps: maps),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(
    ("net", "explainer"),
    [
        (toys.cnn, "grad_cam"),
        (toys.cnn, xai.Captum("LayerGradientXActivation")),
        (toys.vit, "grad_cam"),
        (toys.vit, "attention_rollout"),
    ],
)
def test_a_map_is_laid_back_over_the_image(view, net, explainer):
    side, there, back = VIEWS[view]
    images = toys.images(size=(side, side))
    expected = back(xai.explain(net(), there(images), explainer, TARGET))
    found = xai.explain(Viewed(net(), there), images, explainer, TARGET)
    torch.testing.assert_close(found, expected, rtol=0, atol=0.01 * float(expected.abs().max()))


def test_the_maps_of_several_views_add_up():
    images, views = toys.images(), (torch.clone, lambda x: x.flip(3))
    expected = sum(view(xai.explain(toys.cnn(), view(images), "grad_cam", TARGET)) for view in views)
    torch.testing.assert_close(xai.explain(Viewed(toys.cnn(), *views), images, "grad_cam", TARGET), expected)


@pytest.mark.parametrize("side", [12, 40])
def test_resizing_keeps_the_whole_image(side):
    model = Viewed(toys.cnn(), lambda x: F.interpolate(x, side, mode="bilinear"))
    cells = model.net[:4](model.views[0](toys.images()))
    (gradient,) = torch.autograd.grad(model.net[4:](cells)[:, 0].sum(), cells)
    expected = (cells * gradient.mean((2, 3), keepdim=True)).sum(1, keepdim=True).relu()
    found = xai.explain(model, toys.images(), "grad_cam", 0)
    torch.testing.assert_close(found, resize(expected, (16, 16)))


@pytest.mark.parametrize(
    ("net", "views", "explainer"),
    [
        (toys.cnn, [lambda x: x.roll(8, 3)], "grad_cam"),
        (toys.cnn, [lambda x: x.flip(3) if torch.rand(()) < 0.5 else x], "grad_cam"),
        (toys.cnn, [torch.clone, lambda x: x.flip(3)], xai.Captum("LayerGradCam")),
        (toys.vit, [torch.clone, lambda x: x.flip(3)], "attention_rollout"),
    ],
)
def test_what_cannot_be_laid_back_is_refused(net, views, explainer):
    with pytest.raises(xai.NotApplicable, match=r"flips|rearranges"):
        xai.explain(Viewed(net(), *views), toys.images(), explainer)
