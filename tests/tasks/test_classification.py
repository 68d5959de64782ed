import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lightning_xai as xai
from tests.support import toys
from tests.support.toys import Calls
from tests.support.trainers import scalars


def test_a_saturated_sigmoid_stays_linear():
    rows, model = torch.linspace(-18, 18, 200)[:, None], nn.Sigmoid()
    data, adapter = toys.loader(rows, rows > 0), xai.Adapter(output="probabilities")
    assert (
        xai.evaluate(model, data, [xai.SurrogateFidelity()], {}, adapter).scalars()["fidelity/id/linearity"]
        > 0.99
    )


pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


X, Y = toys.images(9), toys.labels(9)

BINARY = toys.labels(9, classes=2)


def calibration(model, data, **options):
    return scalars(model, data, [xai.Calibration(shifts={}, **options)])


def logit(m, x):
    return 40 * (m.net(x) - m.net(X).mean().detach())


@pytest.mark.parametrize("labels", [BINARY, BINARY.float()[:, None], BINARY.bool(), F.one_hot(BINARY)])
@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_one_logit_means_two_classes(shape, labels):
    model = Calls(lambda m, x: logit(m, x).reshape(shape), classes=1)
    found, z = calibration(model, [(X, labels)]), model(X).flatten().detach()
    assert found["calibration/id/nll"] == pytest.approx(
        F.binary_cross_entropy_with_logits(z, BINARY.float()).item(), 1e-5
    )
    assert found["calibration/id/accuracy"] == pytest.approx(((z > 0) == BINARY).float().mean().item())


def test_class_zero_explains_the_negated_logit():
    model, method = Calls(logit, classes=1), xai.IntegratedGradients(steps=4)
    negative, positive = (xai.explain(model, X, method, target) for target in (0, 1))
    assert positive.abs().sum() > 0
    torch.testing.assert_close(negative, -positive)


@pytest.mark.parametrize("ignored", [-1, -100])
def test_ignored_labels_are_left_out(ignored):
    model, labels = toys.cnn(), Y.masked_fill(torch.arange(9) < 3, ignored)
    expected = F.cross_entropy(model(X[3:]), Y[3:]).item()
    assert calibration(model, [(X, labels)])["calibration/id/nll"] == pytest.approx(expected)
