"""Batches, labels and outputs in the forms that people use give the plain form's numbers."""

from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lightning_xai as xai
from tests.support import toys
from tests.support.toys import Calls
from tests.support.trainers import cheap, same, scalars

X, Y = toys.images(9), toys.labels(9)
BINARY = toys.labels(9, classes=2)
PLAIN = [(X, Y)]


def calibration(model, data, **options):
    return scalars(model, data, [xai.Calibration(shifts={}, **options)])


@pytest.fixture(scope="module")
def plain():
    return scalars(toys.cnn(), PLAIN)


@dataclass
class Sample:
    image: torch.Tensor
    label: torch.Tensor


BATCHES = {
    "with_index": lambda x, y: (x, y, torch.arange(len(x))),
    "index_first": lambda x, y: (torch.arange(len(x)), x, y),
    "path_first": lambda x, y: (("a.png",) * len(x), x, y),
    "with_mask": lambda x, y: (x, x[:, 0], y),
    "with_meta": lambda x, y: (x, {"label": y, "path": ["a"] * len(x)}),
    "dict": lambda x, y: {"id": torch.arange(len(x)), "image": x, "label": y, "path": ["a"] * len(x)},
    "dict_with_constant": lambda x, y: {"x": x, "y": y, "weights": torch.ones(2)},
    "unusual_keys": lambda x, y: {"index": torch.arange(len(x)), "scan": x, "Target": y},
    "nested": lambda x, y: ({"pixel_values": x}, y),
    "namedtuple": namedtuple("Batch", "x y"),
    "dataclass": Sample,
    "column": lambda x, y: (x, y[:, None]),
    "uint8_labels": lambda x, y: (x, y.byte()),
    "float_labels": lambda x, y: (x, y.float()),
    "one_hot": lambda x, y: (x, F.one_hot(y, 3)),
    "soft": lambda x, y: (x, F.one_hot(y, 3) * 0.7 + 0.1),
    "list_labels": lambda x, y: (x, y.tolist()),
    "numpy_labels": lambda x, y: (x, y.numpy()),
    "double_inputs": lambda x, y: (x.double(), y),
}


@pytest.mark.parametrize("form", BATCHES)
def test_batches(form, plain):
    batches = [BATCHES[form](x, y) for x, y in zip(X.split(4), Y.split(4), strict=True)]
    same(scalars(toys.cnn(), batches), plain)


OUTPUTS = {
    "dict": lambda m, x: {"features": m.net[:6](x), "logits": m.net(x)},
    "attribute": lambda m, x: SimpleNamespace(logits=m.net(x)),
    "logits_first": lambda m, x: (m.net[6](h := m.net[:6](x)), h),
    "features_first": lambda m, x: (h := m.net[:6](x), m.net[6](h)),
    "loss_first": lambda m, x: (m.net(x).sum(), m.net(x)),
    "projection_first": lambda m, x: (m.other(h := m.net[:6](x)), m.net[6](h)),
    "with_confidence": lambda m, x: ((z := m.net(x)).softmax(1).amax(1), z),
    "with_maps": lambda m, x: [m.net[:2](x), m.net(x)],
    "trailing_axes": lambda m, x: m.net(x)[:, :, None, None],
    "squeezed": lambda m, x: m.net(x).squeeze(),
}


@pytest.mark.parametrize("chunk_size", [None, 1])
@pytest.mark.parametrize("form", OUTPUTS)
def test_outputs(form, chunk_size, plain):
    model = Calls(OUTPUTS[form]).requires_grad_(False)
    same(scalars(model, PLAIN, cheap(chunk_size=chunk_size)), plain, 1e-4)


class WantsLabels(Calls):
    def forward(self, pixel_values, labels):
        logits = self.net(pixel_values)
        return None if labels is None else F.cross_entropy(logits, labels), logits


class WantsBatch(Calls):
    def forward(self, batch):
        return self.net(batch["pixel_values"])


@pytest.mark.parametrize("kind", [WantsLabels, WantsBatch])
def test_ways_to_take_a_dict_batch(kind, plain):
    same(scalars(kind(None), [{"pixel_values": X, "labels": Y}]), plain)


def test_a_second_input_is_named_by_the_adapter():
    class Two(Calls):
        def forward(self, x, offset):
            return self.net(x) + offset

    offset, adapter = (
        toys.images(9)[:, :, 0, 0],
        xai.Adapter(unpack=lambda b: ({"x": b[0], "offset": b[1]}, b[2])),
    )
    found = calibration(Two(None), [(X, offset, Y)], adapter=adapter)
    assert found["calibration/id/nll"] == pytest.approx(F.cross_entropy(Two(None)(X, offset), Y).item())


def test_outputs_that_nothing_tells_apart_are_asked_about():
    with pytest.raises(ValueError, match=r"Adapter\(head=0\)` or .*head=1"):
        calibration(Calls(OUTPUTS["projection_first"]), [X])


@pytest.mark.parametrize("end", [F.softmax, F.log_softmax])
def test_no_double_softmax(end):
    same(calibration(Calls(lambda m, x: end(m.net(x), 1)), PLAIN), calibration(toys.cnn(), PLAIN))


def test_logits_within_the_unit_interval_are_logits():
    model = Calls(lambda m, x: m.net(x) + 0.5)
    assert 0 < model(X).min() < model(X).max() < 1
    assert calibration(model, PLAIN)["calibration/id/nll"] == pytest.approx(
        F.cross_entropy(model(X), Y).item()
    )


def logit(m, x):
    return 40 * (m.net(x) - m.net(X).mean().detach())


def test_one_logit_beside_its_features():
    model = Calls(OUTPUTS["features_first"], classes=1)
    model.net[6].bias.data.fill_(-1)
    same(calibration(model, [(X, BINARY)]), calibration(model.net, [(X, BINARY)]))


def test_one_output_within_the_unit_interval_is_ambiguous():
    model, data = Calls(lambda m, x: (logit(m, x) / 2).tanh() / 2 + 0.5, classes=1), [(X, BINARY)]
    with pytest.raises(ValueError, match='output="probabilities"'):
        calibration(model, data)
    declared = calibration(model, data, adapter=xai.Adapter(output="probabilities"))
    same(declared, calibration(Calls(logit, classes=1), data))
    same(declared, calibration(Calls(lambda m, x: logit(m, x).sigmoid(), classes=1), data))


def test_float_targets_make_a_regressor_and_what_does_not_apply_is_left_out():
    x = torch.randn(64, 1, generator=torch.Generator().manual_seed(0))
    model = nn.Sequential(nn.Flatten(0), nn.Unflatten(0, (-1, 1)), nn.Linear(1, 1))
    for inputs in (x, x[:, 0]):
        with pytest.warns(UserWarning, match="Calibration was left out"):
            report = xai.evaluate(model, [(inputs, 3 * x)], xai.default_callbacks(shifts={}))
        assert report.about["task"] == "regression"
        assert report.scalars()["fidelity/id/linearity"] == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("labels", "message"),
    [(Y + 1, "classes are 0 to 2"), (torch.ones(9, 3), "Several labels"), (["cat"] * 9, "unpack=")],
)
def test_labels_that_cannot_be_read_show_the_line_to_add(labels, message):
    with pytest.raises((TypeError, ValueError), match=message):
        calibration(toys.cnn(), [(X, labels)])


def test_labels_under_an_unknown_key_are_pointed_out(plain):
    data = [{"image": X, "digit": Y}]
    with pytest.warns(UserWarning, match="No labels.*digit"):
        assert "calibration/id/ece" not in calibration(toys.cnn(), data)
    same(scalars(toys.cnn(), data, adapter=xai.Adapter(unpack=lambda b: (b["image"], b["digit"]))), plain)


def test_a_module_with_no_forward_shows_a_line_that_works(plain):
    model = type("Headless", (L.LightningModule,), {})()
    model.backbone = toys.cnn()
    with pytest.raises(TypeError, match=r"Adapter\(forward=lambda model, inputs: model.backbone\(inputs\)\)"):
        scalars(model, PLAIN)
    for forward in (lambda model, inputs: model.backbone(inputs), "backbone", model.backbone):
        same(scalars(model, PLAIN, adapter=xai.Adapter(forward=forward)), plain)


@pytest.mark.parametrize(
    ("inputs", "undo"),
    [(X.permute(0, 2, 3, 1), lambda x: x.permute(0, 3, 1, 2)), (X * 255, lambda x: x / 255)],
)
def test_channels_last_and_byte_images(inputs, undo):
    inputs = inputs.byte() if inputs.max() > 1 else inputs
    model = Calls(lambda m, x: m.net(undo(x)))
    same(scalars(model, [(inputs, Y)]), scalars(toys.cnn(), [(undo(inputs), Y)]), 1e-3)


def test_a_model_that_scales_only_integers_is_not_given_unscaled_floats():
    model = Calls(lambda m, x: m.net(x if x.is_floating_point() else x / 255))
    with pytest.raises(ValueError, match="x / 255"):
        scalars(model, [((X * 255).byte(), Y)])


@pytest.mark.parametrize("where", ["input", "output"])
def test_a_non_finite_sample_is_counted_and_left_out(where):
    x = X.clone()
    x[0, 0, 0, 0] = torch.nan if where == "input" else 0
    model = Calls(lambda m, x: m.net(x.nan_to_num()) / (x[:, :1, 0, 0] != 0))
    found = scalars(model, [(x, Y)], cheap(shifts={}))
    assert found["calibration/id/non_finite"] == found["drift/id/non_finite"] == 1
    assert found["calibration/id/nll"] == pytest.approx(F.cross_entropy(model(X[1:]), Y[1:]).item())
