import copy
from functools import partial

import pytest
import torch
from torch import nn

import lightning_xai as xai
from lightning_xai.audits.sanity.audit import fails
from lightning_xai.explainers import attention
from tests.support import toys


def check(model, explainers, data=None, **common):
    audit = xai.SanityChecks(explainers, **common)
    return xai.evaluate(model, data or toys.image_loader(8), [audit], shifts={})


def broken(method, change):
    class Broken(method):
        def read(self, trace):
            return change(super().read(trace))

    return Broken()


class Doubled(xai.IntegratedGradients):
    def attribute(self, probe, target):
        return 2 * super().attribute(probe, target)


class Brightness(xai.Explainer):
    def attribute(self, probe, target):
        return probe.inputs.values.abs()


class Noise(xai.Explainer):
    def attribute(self, probe, target):
        return torch.rand_like(probe.inputs.values)


class OwnGradient(xai.Explainer):
    """Calls the model by itself, as a wrapped third-party method does."""

    def attribute(self, probe, target):
        inputs = probe.inputs.values.clone().requires_grad_()
        return torch.autograd.grad(probe.subject.model(inputs).gather(1, target[:, None]).sum(), inputs)[0]


def table(width=5, count=12, scale=1):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(width, 8), nn.Tanh(), nn.Linear(8, 1)).eval()
    rows = torch.randn(count, width) * scale
    return model, toys.loader(rows, model(rows).detach())


@pytest.mark.parametrize("precision", ["32", "bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("make, own", [(toys.cnn, []), (toys.vit, ["attention_rollout"])])
def test_sound_explainers_pass_on_an_untrained_model(make, own, precision):
    names = ["saliency", "integrated_gradients", "grad_cam", *own]
    report = check(make(), names, precision=precision)
    assert report.failed() == {}
    assert [report.scalars()[f"sanity/id/{name}/passed"] for name in names] == [1] * len(names)
    assert report.scalars()["sanity/id/saliency/step"] == 1


@pytest.mark.parametrize(
    "make, explainer, missed",
    [
        (toys.cnn, broken(xai.Saliency, lambda m: m.flip(-1)), "step"),
        (toys.cnn, broken(xai.Saliency, torch.neg), "step"),
        (toys.cnn, broken(xai.Saliency, lambda m: m * torch.nan), "varies"),
        (toys.cnn, Doubled(), "completeness"),
        (toys.cnn, broken(xai.GradCAM, torch.zeros_like), "varies"),
        (toys.cnn, broken(xai.GradCAM, lambda m: m.max() - m), "layer"),
        (toys.vit, broken(xai.AttentionRollout, lambda m: 2 * m), "rollout"),
        (toys.vit, broken(xai.AttentionRollout, lambda m: m.flip(-1)), "rollout"),
        (toys.cnn, Brightness(), "randomisation"),
        (toys.cnn, Noise(), "randomisation"),
    ],
)
def test_a_broken_explainer_fails_and_its_neighbour_does_not(make, explainer, missed):
    report = check(make(), ["saliency", explainer])
    scalars = report.scalars()
    assert list(report.failed()) == [explainer.name]
    assert scalars[f"sanity/id/{explainer.name}/{missed}"] < 0.25
    assert (scalars[f"sanity/id/{explainer.name}/passed"], scalars["sanity/id/saliency/passed"]) == (0, 1)


def test_masking_fails_a_map_that_is_hottest_where_nothing_matters():
    # Each class is the colour of one bright square on black.
    model = nn.Sequential(nn.Conv2d(3, 3, 1, bias=False), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model[0].weight.data = torch.eye(3).view(3, 3, 1, 1)
    labels, images = torch.arange(12) % 3, toys.images(12) / 100
    images[torch.arange(12), labels, 2:10, 2:10] += 1
    inverted = broken(xai.GradCAM, lambda m: m.max() - m)
    report = check(model, ["grad_cam", inverted], toys.loader(images, labels))
    assert report.scalars()["sanity/id/grad_cam/masking"] == 1
    assert list(report.failed()) == ["broken"]
    assert "masking its hottest region" in report.failed()["broken"]


def test_a_backward_pass_that_is_not_the_gradient_fails_saliency():
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, gradient: -gradient)

    class Reversed(nn.Module):
        def forward(self, x):
            return Reverse.apply(x)

    assert "step along" in check(nn.Sequential(Reversed(), toys.cnn()), ["saliency"]).failed()["saliency"]


@pytest.mark.parametrize(
    "change, missed", [(lambda w: 2 * w, "row_sums"), (lambda w: (w == w.amin(-1, True)).float(), "replay")]
)
def test_wrongly_captured_attention_fails_rollout(monkeypatch, change, missed):
    weights = attention._weights
    monkeypatch.setattr(attention, "_weights", lambda named: change(weights(named)))
    report = check(toys.vit(), ["attention_rollout"])
    assert report.scalars()[f"sanity/id/attention_rollout/{missed}"] == 0
    assert "attention_rollout" in report.failed()


def test_an_explainer_that_calls_the_model_sees_random_weights_and_the_model_keeps_its_own():
    model = toys.cnn()
    weights = copy.deepcopy(model.state_dict())
    assert check(model, [OwnGradient()]).scalars()["sanity/id/own_gradient/randomisation"] == 1
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize("width, scale", [(2, 1), (5, 1), (3, torch.tensor([1, 0.03, 0.001]))])
def test_tables(width, scale):
    model, data = table(width, scale=scale)
    report = check(model, ["saliency", "integrated_gradients", Doubled(), Brightness()], data)
    assert set(report.failed()) == {"doubled", "brightness"}


@pytest.mark.parametrize("count", [1, 3])
def test_too_few_samples_settle_nothing(count):
    report = check(toys.cnn(), [Brightness()], max_samples=count)
    assert report.failed() == {}
    assert [finding.level for finding in report.sections[0].findings] == ["note"]


def test_a_head_that_starts_at_zero_fails_nothing():
    model = toys.cnn()
    nn.init.zeros_(model[-1].weight)
    assert check(model, ["saliency", "integrated_gradients", OwnGradient()]).failed() == {}


def test_failing_takes_a_majority_that_luck_does_not_explain():
    assert fails(4, 4, 0.25) and fails(7, 7, 0.5) and fails(17, 32, 0.25)
    assert not (fails(3, 3, 0.25) or fails(6, 6, 0.5) or fails(400, 1000, 0.25) or fails(0, 0, 0.25))


def test_a_failure_marks_the_explainers_numbers_in_other_audits():
    explainers = ["saliency", Brightness()]
    audits = [xai.SanityChecks(explainers), xai.AttributionStats(explainers)]
    rows = xai.evaluate(toys.cnn(), toys.image_loader(8), audits, shifts={}).table().query("audit == 'stats'")
    assert set(rows[rows.failed_sanity].explainer) == {"brightness"}


def test_chunks_do_not_change_the_result():
    whole, chunked = (check(toys.cnn(), ["saliency", "grad_cam"], chunk_size=size) for size in (None, 3))
    assert whole.scalars() == chunked.scalars()


def test_text_in_all_three_audits():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.DistilBertConfig(
        vocab_size=50, dim=16, n_layers=2, n_heads=2, hidden_dim=32, initializer_range=0.2
    )
    model = transformers.DistilBertForSequenceClassification(config).eval()
    texts = []
    for length in [1, 5, 6, 7, 8, 9, 10, 10]:
        ids = torch.tensor([1, *torch.randint(3, 50, (length,)), 2] + [0] * (10 - length))
        texts.append({"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": length % 2})
    names = ["saliency", "integrated_gradients", "attention_rollout"]
    flipped = broken(xai.Saliency, lambda m: m.flip(1))
    audits = [xai.SanityChecks([*names, flipped]), xai.AttributionStats(names), xai.Faithfulness(names)]
    report = xai.evaluate(model, torch.utils.data.DataLoader(texts, batch_size=4), audits, shifts={})
    scalars = report.scalars()
    assert list(report.failed()) == ["broken"]
    assert 0 < scalars["stats/id/saliency/sparsity"] < 1 and "stats/id/saliency/border_share" not in scalars
    # One word has no order.
    assert scalars["faithfulness/id/saliency/degenerate"] == 1
    assert 0 < scalars["faithfulness/id/saliency/deletion"] < 1


@pytest.mark.parametrize(
    "build, file, own",
    [
        (xai.ResNet18, "resnet18", []),
        (
            partial(xai.ViT, patch_size=4, width=128, heads=4, mlp_width=256),
            "vit_compact",
            ["attention_rollout", "integrated_gradients"],
        ),
    ],
)
def test_sound_explainers_pass_on_the_trained_models(data_root, weights_root, build, file, own):
    model = build(weights=weights_root / f"{file}_cifar10.safetensors")
    data = xai.CIFAR10DataModule(data_root, download=False, num_workers=0).test_dataloader()
    report = check(model, ["saliency", "grad_cam", *own], data, max_samples=8)
    assert report.failed() == {}
    assert report.scalars()["sanity/id/saliency/step"] == report.scalars()["sanity/id/grad_cam/varies"] == 1
