"""Models whose answer for a sample depends on chance, or on the batch around it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lightning_xai as xai
from lightning_xai.engine.batch import probe_of
from tests.support import toys

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Around(nn.Module):
    def __init__(self, body, net=toys.cnn):
        super().__init__()
        self.net, self.body = net(), body

    def forward(self, x):
        return self.body(self.net, x)


RANDOM = {
    "dropout": lambda net, x: net[-1](F.dropout(net[:-1](x))),
    "numpy": lambda net, x: net(x + torch.from_numpy(np.random.rand(*x.shape)).float()),
    "coin": lambda net, x: net(x * (1 + (torch.rand(()) < 0.5))),
}


@pytest.mark.parametrize("body", RANDOM)
def test_twins_share_their_draws_in_any_batch(body):
    def audited(batch_size, chunk_size):
        audits = [xai.AttributionDrift(["saliency", xai.KernelShap(8, 8)], chunk_size=chunk_size)]
        data, shifts = toys.image_loader(6, batch_size=batch_size), {"same": xai.Transform(torch.clone)}
        return xai.evaluate(Around(RANDOM[body]), data, [*audits, xai.Calibration()], shifts).scalars()

    found = audited(4, None)
    assert found["drift/same/saliency/iou"] == found["drift/same/kernel_shap/iou"] == 1
    assert audited(1, 3) == pytest.approx(found)


def test_samples_get_draws_of_their_own_and_only_a_random_model_gets_the_note():
    images = toys.images(1).expand(4, -1, -1, -1)
    with probe_of(Around(RANDOM["dropout"]), images) as probe:
        assert len(probe.outputs.unique(dim=0)) == 4 and "random" in probe.subject.notes[0]
    with probe_of(Around(lambda net, x: net(x + 0 * torch.rand(1))), images) as probe:
        assert not probe.subject.notes


def test_a_generator_of_the_models_own_is_seeded_and_left_as_it_was():
    rng = torch.Generator()
    model, state = Around(lambda net, x: net(x + torch.rand(x.shape, generator=rng))), rng.get_state()
    first, second = (xai.explain(model, toys.images(), "saliency") for _ in range(2))
    assert torch.equal(first, second) and torch.equal(rng.get_state(), state)


def test_a_model_that_keeps_a_state_is_refused_and_the_advice_works():
    seen = []
    model = Around(lambda net, x: seen.append(1) or net(x * len(seen)))
    with pytest.raises(xai.NotApplicable, match="two answers"):
        xai.explain(model, toys.images(), "saliency")
    found = xai.explain(
        model, toys.images(), "saliency", adapter=xai.Adapter(lambda m, x: seen.clear() or m(x))
    )
    torch.testing.assert_close(found, xai.explain(model.net, toys.images(), "saliency"))


SIZED = {
    "fails_alone": lambda net, x: net(x).squeeze().log_softmax(1),
    "misreads_alone": lambda net, x: net(x).T.squeeze().log_softmax(0).view(3, -1).T * min(len(x) - 1, 1),
    "takes_five": lambda net, x: net(x).view(5, 3).log_softmax(1),
}


@pytest.mark.parametrize("body", SIZED)
@pytest.mark.parametrize(
    ("explainer", "net"),
    [
        ("grad_cam", toys.cnn),
        (xai.IntegratedGradients(3), toys.cnn),
        ("attention_rollout", toys.vit),
        ("grad_cam", toys.vit),
    ],
)
def test_a_model_that_needs_more_rows_gets_the_maps_of_one_that_does_not(body, explainer, net):
    plain, images = Around(lambda net, x: net(x).log_softmax(1), net), toys.images(6)
    for count in (1, 6):
        found = xai.explain(Around(SIZED[body], net), images[:count], explainer, chunk_size=5)
        torch.testing.assert_close(found, xai.explain(plain, images[:count], explainer))


@pytest.mark.parametrize("size", [1, 4, 5])
def test_a_model_that_takes_only_its_loaders_batch_size(size):
    data = toys.image_loader(20, batch_size=size)
    fixed, free = (
        xai.evaluate(model, data, [xai.Calibration(max_samples=7), xai.AttributionDrift(max_samples=3)])
        for model in (Around(lambda net, x: net(x).view(size, 3)), toys.cnn())
    )
    assert fixed.scalars() == pytest.approx(free.scalars(), abs=1e-5)


@pytest.mark.parametrize(
    "body",
    [
        lambda net, x: F.batch_norm(net(x), None, None, training=True),
        lambda net, x: net(F.batch_norm(x, None, None, training=True)),
        lambda net, x: net(x).softmax(0),
        lambda net, x: net(x) + torch.arange(len(x))[:, None],
        lambda net, x: net(x) / len(x),
        lambda net, x: F.dropout(net(x - x.mean(0)), 0.1),
    ],
)
@pytest.mark.parametrize("count", [1, 4])
def test_a_model_that_reads_its_batch_is_refused(body, count):
    with pytest.raises(xai.NotApplicable, match="rest of its batch"):
        xai.explain(Around(body), toys.images(count), "saliency")


def test_one_at_a_time_is_the_fix_only_where_it_works():
    model = Around(lambda net, x: net(F.batch_norm(x, None, None, training=True)))
    with pytest.raises(xai.NotApplicable, match="chunk_size=1"):
        xai.explain(model, toys.images(), "saliency")
    images = toys.images().requires_grad_()
    (expected,) = torch.autograd.grad(sum(model(one[None]).max() for one in images), images)
    torch.testing.assert_close(xai.explain(model, images, "saliency", chunk_size=1), expected.abs())
    model = Around(lambda net, x: F.batch_norm(net(x), None, None, training=True))
    with pytest.raises(xai.NotApplicable, match=r"Mend that\."):
        xai.explain(model, toys.images(), "saliency", chunk_size=1)


def test_dropout_that_was_switched_back_on_stays_on():
    model = nn.Sequential(toys.cnn(), nn.Dropout(0.5))

    def is_random():
        report = xai.evaluate(model, toys.image_loader(4), [xai.Calibration()], {})
        return any("random in evaluation" in note for note in report.notes)

    assert not is_random() and model.training
    model.eval()[1].train()
    assert is_random() and model[1].training and not model.training


def test_a_model_that_needs_its_rows_sorted_gets_its_own_outputs():
    def sorted_only(net, x):
        means = x.flatten(1).mean(1)
        if (means.diff() > 0).any():
            raise RuntimeError("must be sorted in decreasing order")
        return net(x)

    model, images = Around(sorted_only).eval(), torch.rand(9, 3, 16, 16)
    labels = torch.arange(9) % 3
    data = [(images[at : at + 1], labels[at : at + 1]) for at in range(9)]
    found = xai.evaluate(model, data, [xai.Calibration()], {}).scalars()
    wanted = F.cross_entropy(model.net(images), labels).item()
    assert found["calibration/id/nll"] == pytest.approx(wanted, rel=1e-5)
