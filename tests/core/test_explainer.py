import pytest
import torch
from torch import nn

import lightning_xai as xai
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


pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
