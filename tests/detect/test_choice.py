"""Where a batch or an output can be read in several ways, the evidence settles it or the user is asked."""

import re
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lightning_xai as xai
from tests.support import toys

torch.manual_seed(0)
X, TABLE, NET, BLIND = torch.randn(96, 6), torch.randn(96, 4), nn.Linear(6, 4), nn.Linear(6, 4)
NET.weight.data *= 12
Y = torch.multinomial(NET(X).softmax(1), 1)[:, 0]
NOISE = toys.labels(96, 4, seed=5)


class Calls(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.net, self.blind, self.call = NET, BLIND, call

    def forward(self, x):
        return self.call(self, x)


def audited(model, data, adapter=None, shifts=None):
    data = toys.loader(*data) if isinstance(data, tuple) else data
    return xai.evaluate(model, data, [xai.Calibration()], shifts or {}, adapter)


def has_loss(report, logits, labels=Y, split="id"):
    expected = F.cross_entropy(logits, labels).item()
    assert report.scalars()[f"calibration/{split}/nll"] == pytest.approx(expected, rel=1e-4)


def pasted(line):
    return eval(line, {"Adapter": xai.Adapter})


def offered(error):
    return [pasted(line) for line in re.findall("`adapter=(.*?)`", str(error.value))]


EXTRAS = {
    "mask": NOISE > 0,
    "ones": torch.ones(96),
    "weight": X[:, 0].abs(),
    "group": NOISE,
    "coarse": Y // 2,
    "index": torch.arange(96),
    "table": TABLE[:, :3],
}


@pytest.mark.parametrize("name", EXTRAS)
def test_the_labels_are_those_that_the_predictions_match(name):
    for data in ((X, EXTRAS[name], Y), (X, Y, EXTRAS[name])):
        report = audited(NET, data)
        has_loss(report, NET(X))
        assert audited(NET, data, pasted(report.about["adapter"])).scalars() == report.scalars()


@pytest.mark.parametrize("name", ["mask", "ones", "weight", "index", "table"])
def test_an_untrained_models_labels_are_told_from_bookkeeping(name):
    has_loss(audited(BLIND, (X, EXTRAS[name], NOISE)), BLIND(X), NOISE)


def test_labels_that_nothing_tells_apart_are_asked_about_unless_they_are_named():
    other = toys.labels(96, 4, seed=6)
    with pytest.raises(ValueError, match="several ways") as error:
        audited(BLIND, (X, other, NOISE))
    for adapter, labels in zip(offered(error), (other, NOISE), strict=True):
        has_loss(audited(BLIND, (X, other, NOISE), adapter), BLIND(X), labels)
    has_loss(audited(BLIND, [namedtuple("Batch", "x site label")(X, other, NOISE)]), BLIND(X), NOISE)


def test_a_group_does_not_replace_labels_that_are_misnumbered_or_less_well_predicted():
    noisy = torch.where(X[:, 0] > 0.3, NOISE, Y)
    for data in ((X, Y + 1, NOISE), (X, noisy, NET(X).argmax(1))):
        with pytest.raises(ValueError, match="several ways"):
            audited(NET, data)


def test_an_iterator_that_was_misread_is_refused_with_a_line_that_works():
    with pytest.raises(ValueError, match="iterator") as error:
        audited(NET, iter(toys.loader(X, NOISE, Y)))
    has_loss(audited(NET, iter(toys.loader(X, NOISE, Y)), *offered(error)), NET(X))


class Fused(nn.Module):
    def forward(self, image, table):
        return NET(image) + 9 * table


class Optional(Fused):
    def forward(self, image, table=None):
        return NET(image) if table is None else super().forward(image, table)


class Starred(Fused):
    def forward(self, *inputs):
        return Optional()(*inputs)


@pytest.mark.parametrize("model", [Fused(), Optional(), Starred()])
def test_a_second_input_is_passed_on(model):
    labels = (logits := model(X, TABLE)).argmax(1)
    shifts = {"bare": xai.Novel(toys.loader(X, TABLE))}
    for data in (
        (X, labels, TABLE),
        (X, TABLE, labels),
        (X, TABLE, labels, torch.arange(96)),
        [((X, TABLE), labels)],
    ):
        has_loss(report := audited(model, data, None, shifts), logits, labels)
        assert audited(model, data, pasted(report.about["adapter"]), shifts).scalars() == report.scalars()
    if type(model) is not Starred:
        has_loss(audited(model, [{"x": X, "meta": TABLE, "y": labels}]), logits, labels)


def test_a_shifts_loader_may_have_another_form_under_the_pasted_line_too():
    data, bare = (torch.arange(96), X, Y), {"a": xai.Novel([X]), "b": xai.Unpaired(toys.loader(X * 2, Y))}
    report = audited(NET, data, None, bare)
    has_loss(report, NET(X * 2), split="b")
    assert audited(NET, data, pasted(report.about["adapter"]), bare).scalars() == report.scalars()
    shifts = {"b": xai.Unpaired(toys.loader(X * 2, Y))}
    with pytest.raises(ValueError, match="another form") as error:
        audited(NET, (X, NOISE, Y), None, shifts)
    has_loss(audited(NET, (X, NOISE, Y), *offered(error), shifts), NET(X * 2), split="b")


@pytest.mark.parametrize(
    "call",
    [
        lambda m, x: (m.blind(x), m.net(x)),
        lambda m, x: {"colour": m.blind(x), "shape": m.net(x)},
        lambda m, x: {"aux_out": m.net(x) * 2, "cls_out": m.net(x)},
        lambda m, x: ((z := m.net(x)).softmax(1), z),
    ],
)
def test_of_two_heads_of_one_width_the_names_or_the_labels_pick_one(call):
    has_loss(audited(Calls(call), (X, Y)), NET(X))


@pytest.mark.parametrize(
    "call", [lambda m, x: {"logits": m.blind(x), "shape": m.net(x)}, lambda m, x: (m.blind(x), [m.net(x)])]
)
def test_a_head_that_only_looks_right_is_asked_about(call):
    with pytest.raises(ValueError, match="another matches") as error:
        audited(Calls(call), (X, Y))
    for adapter, net in zip(offered(error), (NET, BLIND), strict=True):
        has_loss(audited(Calls(call), (X, Y), adapter), net(X))


def test_of_two_usual_keys_the_predictions_pick_one():
    has_loss(audited(NET, [{"x": X, "label": NOISE, "target": Y}]), NET(X))


def test_two_heads_that_match_alike_are_asked_about():
    model = Calls(lambda m, x: (m.net(x) * 2, m.net(x)))
    with pytest.raises(ValueError, match="several outputs") as error:
        audited(model, (X, Y))
    has_loss(audited(model, (X, Y), offered(error)[1]), NET(X))


@pytest.mark.parametrize("call", [lambda m, x: m.net(x).sigmoid(), lambda m, x: m.net(x).sigmoid() * 0.9])
def test_a_sigmoid_for_each_class_gets_no_softmax(call):
    found = audited(model := Calls(call), (X, Y)).scalars()
    assert found["calibration/id/confidence"] == pytest.approx(model(X).amax(1).mean().item())


def test_one_label_of_several_needs_its_own_output():
    table = (NET(X) > 0).float()
    for data, adapter in (
        ((X, table), xai.Adapter(unpack=lambda b: (b[0], b[1][:, 2]))),
        ((X, table[:, 2]), None),
    ):
        with pytest.raises(ValueError, match=re.escape("forward=lambda model, x: model(x)[:, 2]")):
            audited(NET, data, adapter)
    adapter = xai.Adapter(forward=lambda model, x: model(x)[:, 2], unpack=lambda b: (b[0], b[1][:, 2]))
    report = audited(NET, (X, table), adapter)
    expected = F.binary_cross_entropy_with_logits(NET(X)[:, 2], table[:, 2]).item()
    assert report.scalars()["calibration/id/nll"] == pytest.approx(expected, rel=1e-4)
    assert audited(NET, (X, table), pasted(report.about["adapter"])).scalars() == report.scalars()


def test_two_classes_of_many_are_not_taken_for_one_label_of_several():
    has_loss(audited(NET, (X[Y < 2], Y[Y < 2])), NET(X[Y < 2]), Y[Y < 2])


def test_a_stated_place_that_the_batch_lacks_is_refused():
    with pytest.raises(ValueError, match=r"no part 'lable'.*'x', 'y'"):
        audited(NET, [{"x": X, "y": Y}], xai.Adapter(unpack=("x", "lable")))


def test_the_page_shows_the_line_and_an_old_report_has_none(tmp_path):
    model = nn.Sequential(nn.Linear(3 * 16 * 16, 3))
    report = audited(model, [{"<b>": toys.images(), "label": toys.labels()}])
    assert "lambda model, inputs: model(inputs['<b>'].flatten(1))" in report.about["adapter"]
    report.to_html(page := tmp_path / "page.html")
    assert "unpack=({&#39;&lt;b&gt;&#39;" in page.read_text("utf-8")
    del report.about["adapter"]
    report.to_html(page)
    assert "How the model was read" not in page.read_text("utf-8")
