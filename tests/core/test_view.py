import copy

import pytest
import torch
from torch import nn

import lightning_xai as xai
from lightning_xai.engine.batch import probe_of
from tests.support import toys
from tests.support.results import values

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def table(count):
    return torch.randn(count, 10), torch.arange(count) % 3


def test_a_part_kept_out_of_mixed_precision_stays_out():
    class FullPrecisionHead(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Linear(10, 10_000), nn.Linear(10_000, 3)

        def forward(self, x):
            hidden = self.body(x)
            with torch.autocast("cpu", enabled=False):
                return self.head(hidden.float())

    model, (x, y) = FullPrecisionHead(), table(4)
    report = xai.evaluate(model, toys.loader(x, y), [xai.Calibration(precision="bf16-mixed")], {})
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        expected = model(x).softmax(1).amax(1)
    assert values(report, "id", "confidence") == pytest.approx(expected.numpy(), abs=1e-4)


DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


class Net(nn.Module):
    """Large enough for the faster view, with each way of not being foldable on offer."""

    def __init__(self, quirk):
        super().__init__()
        torch.manual_seed(0)
        self.quirk, self.stem, self.conv = quirk, nn.Conv2d(3, 112, 3, 4), nn.Conv2d(112, 112, 3, padding=1)
        self.first, self.second, self.head = nn.BatchNorm2d(112), nn.BatchNorm2d(112), nn.Linear(112 * 16, 3)
        for norm in (self.first, self.second):
            for tensor in (norm.running_mean, norm.running_var, norm.weight.data, norm.bias.data):
                tensor.uniform_(0.5, 1.5)

    def forward(self, x):
        raw = self.conv(self.first(self.stem(x)).tanh())
        out = raw if self.quirk == "branch" and len(x) == 5 else self.second(raw)
        out = out + raw if self.quirk == "skip" else out
        return self.head(out.view(len(x), -1) if self.quirk == "view" else out.flatten(1))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("quirk", "folds"), [("none", 2), ("view", 2), ("skip", 1), ("branch", 2)])
def test_the_faster_view_gives_the_models_own_outputs(quirk, folds, device):
    model, images = Net(quirk).eval().to(device), toys.images(5).to(device)
    before = copy.deepcopy(model.state_dict())
    with probe_of(model, images) as probe, probe.subject.without_tf32():
        assert len(probe.subject.view.folds) == folds
        torch.testing.assert_close(probe.subject.outputs(probe.inputs), model(images), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_grad_cam_on_a_folded_convolution_sees_its_own_output():
    model, images = Net("none").eval(), toys.images(4)
    with probe_of(model, images) as probe:
        assert probe.subject.view is not None
        found = probe.attribution(xai.GradCAM("conv"))
    torch.testing.assert_close(found, xai.explain(model, images, xai.GradCAM("conv")))


@pytest.mark.parametrize("on", [True, False])
def test_the_faster_view_can_be_switched_off(on):
    model, skipped = Net("none").eval(), []
    model.first.register_forward_hook(lambda _, args, output: skipped.append(output is args[0]))
    xai.evaluate(model, [toys.images(8)], [xai.Calibration()], {}, xai.Adapter(faster_view=on))
    assert skipped and any(skipped) == on
