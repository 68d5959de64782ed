"""Gradients that miss a part of the model's response are refused, and others are not."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lightning_xai as xai
from tests.support import toys

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b = (nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3)) for _ in "ab")
        self.body = body

    def forward(self, x):
        return self.body(self, x)


def rows(count=16):
    return torch.randn(count, 6, generator=torch.Generator().manual_seed(1))


def in_numpy(x):
    return torch.from_numpy(np.tanh(x.detach().numpy()))


def rounded(x):
    return x + (x.round() - x).detach()


def last_column(x, value):
    return torch.cat([x[:, :-1], value(x[:, -1:])], 1)


MISSED = {
    "numpy": lambda net, x: net.a(x) + net.b(in_numpy(x)),
    "list": lambda net, x: net.a(x) + net.b(torch.tensor(x.tolist())),
    "numpy_beside_an_estimator": lambda net, x: net.a(rounded(x)) + net.b(in_numpy(x)),
    "cast": lambda net, x: net.a(x) + net.b(x.long().float()),
    "one_hot": lambda net, x: net.a(x) + F.one_hot(x[:, 0].abs().long().clamp(max=2), 3),
    "faint_flag": lambda net, x: net.a(last_column(x, lambda column: 0.02 * (column + (column > 0)))),
    "faint_column": lambda net, x: net.a(last_column(x, lambda column: 0.02 * (column > 0))),
}


@pytest.mark.parametrize("body", MISSED)
def test_a_missed_part_is_refused_and_the_default_moves(body):
    net = Net(MISSED[body])
    for explainer in ("saliency", "integrated_gradients", xai.Captum("InputXGradient")):
        with pytest.raises(xai.NotApplicable, match="Use `lime`"):
            xai.explain(net, rows(), explainer)
    data = toys.loader(rows(), toys.labels(16))
    report = xai.evaluate(net, data, [xai.AttributionDrift(max_samples=4)], {"same": xai.Paired(data)})
    assert report.scalars()["drift/same/lime/iou"] == 1


class Sign(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.sign())
    backward = staticmethod(lambda context, gradient: gradient)


def routed(net, x):
    return torch.where(x[:, :2].argmax(1, keepdim=True) == 0, net.a(x), net.b(x))


COVERED = {
    "own_relu": lambda net, x: net.a(torch.where(x > 0, x, 0.1 * x)),
    "logged": lambda net, x: (in_numpy(x), x.max().item(), net.a(x))[-1],
    "logged_estimator": lambda net, x: (in_numpy(x), net.a(rounded(x)))[-1],
    "own_backward": lambda net, x: net.a(Sign.apply(x)),
    "unused_column": lambda net, x: net.a(last_column(x, torch.zeros_like).clamp(max=int(x.max() > 9) + 9)),
    "routed": routed,
}


@pytest.mark.parametrize("count", [1, 16])
@pytest.mark.parametrize("body", COVERED)
def test_a_way_out_that_hides_nothing_keeps_plain_autograd(body, count):
    net, x = Net(COVERED[body]), rows(count).requires_grad_()
    (expected,) = torch.autograd.grad(net(x).amax(1).sum(), x)
    torch.testing.assert_close(xai.explain(net, x, "saliency"), expected.abs())


def test_no_grad_in_an_estimator_and_around_a_frozen_branch():
    def body(net, x):
        with torch.no_grad():
            step = (8 * x).round() / 8 - x
        with torch.no_grad():
            frozen = net.b(x)
        return net.a(x + step) + frozen

    x, net = rows().requires_grad_(), Net(body)
    (expected,) = torch.autograd.grad((net.a(rounded(8 * x) / 8) + net.b(x))[:, 0].sum(), x)
    torch.testing.assert_close(xai.explain(net, x, "saliency", 0), expected.abs())


def test_an_input_that_the_model_ignores_is_not_explained():
    net, adapter = Net(lambda net, x: net.a(x)), xai.Adapter(forward=lambda net, batch: net(batch["used"]))
    for explainer in ("saliency", "lime"):
        with pytest.raises(xai.NotApplicable, match="not to 'x'"):
            xai.explain(net, {"x": rows() + 1, "used": rows()}, explainer, adapter=adapter)
