"""The shared pass, Integrated Gradients and the faster view."""

import copy
from collections import Counter

import pytest
import torch
import toys
from captum import attr
from torch import nn

import lightning_xai as xai
from lightning_xai.engine.functions import alone

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


def inputs_seen(audits, count=80):
    model, seen = toys.cnn(), Counter()
    model.register_forward_pre_hook(
        lambda _, args: seen.update(row.detach().numpy().tobytes() for row in args[0])
    )
    xai.evaluate(
        model, toys.image_loader(count), audits, {"a": xai.Corruption("contrast"), "b": xai.Corruption("fog")}
    )
    return seen


def test_no_logit_or_map_is_computed_twice():
    drifts = [xai.AttributionDrift(), xai.AttributionDrift([xai.GradCAM(name="again")], 0.1, name="other")]
    seen = inputs_seen([xai.Calibration(), xai.SurrogateFidelity(), *drifts])
    # Four samples are also used to read the model, and one of them, disturbed four ways, to find its layers.
    assert len(seen) == 3 * 80 + 4
    assert sum(times > 1 for times in seen.values()) == 4
    assert seen == inputs_seen([xai.AttributionDrift()])


def test_equal_explainers_share_their_maps_across_audits():
    def audit(name):
        return xai.AttributionDrift([xai.IntegratedGradients(steps=3)], name=name)

    assert inputs_seen([audit("a"), audit("b")], 8) == inputs_seen([audit("a")], 8)


@pytest.mark.parametrize("device", DEVICES)
def test_results_depend_on_neither_batch_size_nor_company_nor_device(device):
    def run(audits, batch_size, device):
        data = toys.image_loader(70, batch_size=batch_size)
        shifts = {
            "noise": xai.Corruption("gaussian_noise"),
            "other": xai.Unpaired(toys.image_loader(9, seed=1)),
        }
        return xai.evaluate(toys.cnn(activation=nn.Tanh).to(device), data, audits, shifts).scalars()

    def audits(**common):
        return [
            xai.AttributionDrift(**common),
            xai.Calibration(**common),
            xai.SurrogateFidelity(**common),
            xai.SoftStability(max_samples=3, **common),
        ]

    apart = {key: value for audit in audits(chunk_size=7) for key, value in run([audit], 5, "cpu").items()}
    assert run(audits(), 64, device) == pytest.approx(apart, abs=1e-4 if device == "cpu" else 0.03)


def test_fewer_samples_nest_in_more():
    def chosen(count):
        report = xai.evaluate(toys.cnn(), toys.image_loader(40), [xai.Calibration(max_samples=count)], {})
        return set(report.samples["index"])

    assert chosen(5) < chosen(20) != set(range(20))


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
    with alone(model, images, classifies=True) as setting, setting.subject.without_tf32():
        assert len(setting.subject.view.folds) == folds
        torch.testing.assert_close(
            setting.subject.outputs(setting.sample), model(images), atol=1e-4, rtol=1e-4
        )
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_grad_cam_on_a_folded_convolution_sees_its_own_output():
    model, images = Net("none").eval(), toys.images(4)
    with alone(model, images, classifies=True) as setting:
        assert setting.subject.view is not None
        found = setting.probe(setting.sample).attribution(xai.GradCAM("conv"))
    torch.testing.assert_close(found, xai.explain(model, images, xai.GradCAM("conv")))


def test_the_trained_resnet_gives_the_known_figures(data_root, weights_root):
    data = xai.CIFAR10DataModule(data_root, download=False, corruptions=["gaussian_noise_1"], novel=["svhn"])
    model = xai.ResNet18(weights=weights_root / "resnet18_cifar10.safetensors")
    audits = [xai.AttributionDrift(["saliency"], max_samples=64), xai.Calibration(max_samples=200)]
    found = xai.evaluate(model, data.test_dataloader(), audits, data.shifts).scalars()
    assert found["calibration/id/accuracy"] == pytest.approx(0.90, abs=0.06)
    assert found["drift/gaussian_noise_1/saliency/iou"] == pytest.approx(0.244, abs=0.02)
    assert found["drift/svhn/saliency/unpaired_iou"] == pytest.approx(0.143, abs=0.02)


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


def test_a_saturated_sigmoid_stays_linear():
    rows, model = torch.linspace(-18, 18, 200)[:, None], nn.Sigmoid()
    data, adapter = toys.loader(rows, rows > 0), xai.Adapter(output="probabilities")
    assert (
        xai.evaluate(model, data, [xai.SurrogateFidelity()], {}, adapter).scalars()["fidelity/id/linearity"]
        > 0.99
    )


def test_integrated_gradients_in_bf16_stay_near_float32_on_a_transformer(monkeypatch):
    monkeypatch.setattr("lightning_xai.engine.model.subject.VIEW_WEIGHTS", 0)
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
