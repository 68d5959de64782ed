import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import lightning_xai as xai
from lightning_xai.core.model.precision import without_tf32
from tests.support import toys


def test_a_subclass_of_a_built_in_is_called_through_its_own_attribute():
    class Squared(xai.Saliency):
        def attribute(self, probe, target):
            return super().attribute(probe, target).square()

    model, images = toys.cnn(), toys.images()
    torch.testing.assert_close(
        xai.explain(model, images, Squared()), xai.explain(model, images, "saliency") ** 2, atol=0, rtol=1e-5
    )


def test_a_model_that_leaves_torch_is_refused_gradients_with_the_reason():
    class Module(nn.Module):
        def forward(self, x):
            return torch.from_numpy(x.detach().numpy()[:, :3])

    with pytest.raises(xai.NotApplicable, match="no gradient"):
        xai.explain(Module(), torch.randn(4, 5), "saliency")


def test_a_changed_copy_of_a_used_explainer_has_the_key_of_its_settings():
    first = xai.IntegratedGradients(2, 0.0)
    xai.explain(toys.cnn(), toys.images(), first)
    changed = copy.deepcopy(first)
    changed.baseline = 1.0
    assert first.key != changed.key == xai.IntegratedGradients(2, 1.0).key


class Own(xai.Explainer):
    def __init__(self, attribute, value):
        setattr(self, attribute, value)


@pytest.mark.parametrize("attribute", ["setting", "_setting"])
@pytest.mark.parametrize(
    "make",
    [
        lambda n: n,
        lambda n: torch.full((2000,), 1.0).index_fill(0, torch.tensor(1000), n),
        lambda n: np.full(3, n),
        lambda n: {"inner": [torch.tensor(n)]},
        lambda n: lambda x: x * n,
        lambda n: partial(torch.add, other=n),
        lambda n: Own("_inner", n),
        lambda n: range(n),
    ],
)
def test_unlike_settings_have_unlike_keys_and_reprs(attribute, make):
    first, again, other = (Own(attribute, make(n)) for n in (2, 2, 3))
    assert first.key != other.key and repr(other) != repr(first) == repr(again)


def test_a_layer_is_told_by_its_place_in_the_model():
    model, retrained = toys.cnn(), toys.cnn()
    retrained[2].weight.data *= 2
    pairs = [(net, xai.GradCAM(net[at])) for net, at in ((model, 0), (model, 2), (retrained, 2))]
    for net, explainer in pairs:
        xai.explain(net, toys.images(), explainer)
    assert repr(pairs[0][1]) != repr(pairs[1][1]) == repr(pairs[2][1])
    assert repr(xai.IntegratedGradients(4)) == "IntegratedGradients(steps=4, baseline=None)"


def test_a_model_may_set_cudnn_flags():
    model, images = toys.cnn(), toys.images()

    def forward(model, images):
        with torch.backends.cudnn.flags(enabled=False):
            return model(images)

    found = xai.explain(model, images, "saliency", adapter=xai.Adapter(forward))
    torch.testing.assert_close(found, xai.explain(model, images, "saliency"))
    # The switches can be set without a GPU.
    with without_tf32(torch.device("cuda")):
        assert torch.backends.cudnn.conv.fp32_precision != "tf32"
        forward(model, images)
    assert torch.backends.cudnn.allow_tf32


def test_shapley_sampling_gives_each_colour_patch_its_sum_in_a_linear_model():
    model, images = nn.Sequential(nn.Flatten(), nn.Linear(48, 3)), toys.images(2, (4, 4))
    method = xai.Captum("ShapleyValueSampling", call={"feature_mask": "patches", "n_samples": 1})
    expected = (images * model[1].weight[0].view(3, 4, 4)).sum(1, keepdim=True).expand_as(images)
    torch.testing.assert_close(xai.explain(model, images, method, 0), expected)


pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
