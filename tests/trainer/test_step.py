"""Audits score what the validation step scores, or say which line would make them."""

import copy
import re

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn

import lightning_xai as xai
from tests.support import toys
from tests.support.trainers import Lit, hooks_on, metrics_of, trainer

pytestmark = pytest.mark.usefixtures("no_page")
X, Y, OTHER = toys.images(16), toys.labels(16), toys.labels(16, seed=1)
TABLE = X[:, :, 0, 0] * 4


class Project(Lit):
    """`score(model, *batch)` gives the logits and the labels."""

    def __init__(self, score, forward=lambda m, x: m.net(x)):
        super().__init__()
        self.ema, self.head = copy.deepcopy(self.net), nn.Linear(3, 3)
        self.score, self.call = score, forward

    def forward(self, x):
        return self.call(self, x)

    def training_step(self, batch, index):
        return F.cross_entropy(self.net(batch[0]), batch[-1])

    def validation_step(self, batch, index):
        self.log("val_loss", F.cross_entropy(*self.score(self, *batch)))

    test_step = validation_step


def validated(model, *tensors, adapter=None, **options):
    audit = xai.Calibration(shifts={}, adapter=adapter)
    found = trainer(audit, **options).validate(model, toys.loader(*tensors or (X, Y)), verbose=False)[0]
    assert hooks_on(model) == 0
    return found, audit.report


def gives_the_steps_loss(*args, tolerance=1e-5, **options):
    found, report = validated(*args, **options)
    assert found["val_calibration/id/nll"] == pytest.approx(found["val_loss"], abs=tolerance)
    return report


def both(m, x):
    return m.ema(x) * 2, m.net(x)


def moved(model):
    model.ema[6].bias.data += torch.tensor([1.0, 0, -1])
    return model


SETTLED = {
    "other_network": (Project(lambda m, x, y: (m.ema(x), y)), X, Y),
    "forward_does_more": (Project(lambda m, x, y: (m.net(x), y), lambda m, x: m.net(x * 2)), X, Y),
    "second_head": (Project(lambda m, x, y: (m(x)[1], y), both), X, Y),
    "head_against_its_name": (
        Project(lambda m, x, y: (m(x)["aux"], y), lambda m, x: {"aux": m.ema(x), "logits": m.net(x)}),
        X,
        Y,
    ),
    "third_tensor": (Project(lambda m, x, _, y: (m(x), y)), X, OTHER, Y),
    "second_image": (Project(lambda m, _, x, y: (m(x), y)), X.flip(3), X, Y),
    "column_of_labels": (Project(lambda m, x, y: (m(x).float(), y.squeeze(1).long())), X, Y[:, None].float()),
    "softmax_in_forward": (Project(lambda m, x, y: (m.net(x), y), lambda m, x: m.net(x).softmax(1)), X, Y),
}


@pytest.mark.parametrize("name", SETTLED)
def test_the_step_settles_the_reading_and_the_reports_line_repeats_it(name):
    model, *tensors = SETTLED[name]
    report = gives_the_steps_loss(moved(model), *tensors)
    adapter = eval(report.about["adapter"], {"Adapter": xai.Adapter})
    alone = xai.evaluate(model, toys.loader(*tensors), [xai.Calibration()], {}, adapter)
    assert alone.scalars() == pytest.approx(report.scalars())
    gives_the_steps_loss(model, *tensors, adapter=adapter)


def test_a_module_with_no_forward_and_a_batch_with_unusual_keys():
    class Headless(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.unused, self.parts = nn.Linear(2, 2), nn.ModuleList([toys.cnn()])

        def test_step(self, batch):
            self.log("loss", F.cross_entropy(self.parts[0](batch["scan"]), batch["grade"]), batch_size=1)

    data = torch.utils.data.DataLoader([{"scan": X, "site": OTHER, "grade": Y}], None)
    [found] = trainer(xai.Calibration(shifts={})).test(Headless(), data, verbose=False)
    assert found["test_calibration/id/nll"] == pytest.approx(found["loss"])


def test_an_optional_second_input_in_any_place():
    class Fused(Project):
        def forward(self, x, table=None):
            return self.net(x) + (0 if table is None else self.head(table))

    gives_the_steps_loss(Fused(lambda m, x, t, y: (m(x, t), y)), X, TABLE, Y)
    gives_the_steps_loss(Fused(lambda m, x, y, t: (m(x, t), y)), X, Y, TABLE)
    gives_the_steps_loss(Fused(lambda m, x, t, y: (m(x), y)), X, TABLE, Y)
    with pytest.raises(ValueError, match="other inputs"):
        validated(Fused(lambda m, x, t, y: (m(x, t - 2), y)), X, TABLE, Y)


CHANGES = {
    "normalised": (lambda m, x: m((x - 0.5) / 0.25), "other inputs"),
    "in_place": (lambda m, x: m(x.sub_(0.5)), "other inputs"),
    "transposed": (lambda m, x: m(x.transpose(2, 3)), "other inputs"),
    "resized": (lambda m, x: m(F.interpolate(x, 24)), "other inputs"),
    "through_numpy": (lambda m, x: m(torch.from_numpy(x.numpy() * 2)), "other inputs"),
    "normalised_views": (lambda m, x: m(x * 2 - 1) + m(x.flip(3) * 2 - 1), "other inputs"),
    "further_layer": (lambda m, x: m.head(m(x)), "other layers"),
    "ensemble": (lambda m, x: m(x) + m.ema(x), "other layers"),
    "temperature": (lambda m, x: m(x) / 2, "changes the model's output"),
    "other_order": (lambda m, x: m(x)[:, [2, 0, 1]], "changes the model's output"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_step_that_does_more_is_refused_before_training_and_the_advice_works(name):
    change, message = CHANGES[name]
    model = Project(lambda m, x, y: (change(m, x), y))
    with pytest.raises(ValueError, match=f"{message}.*Adapter\\(forward="):
        trainer(xai.Calibration(shifts={})).fit(model, toys.loader(X, Y), toys.loader(X, Y))
    assert model.global_step == 0
    gives_the_steps_loss(model, adapter=xai.Adapter(forward=change))
    validated(model, adapter=xai.Adapter(follow_step=False))


@pytest.mark.parametrize("how", ["compiled", "scripted", "unpack", "forward", "head", "bf16-mixed"])
def test_no_setting_switches_the_check_off(how):
    model = Project(lambda m, x, y: (m(x * 2 - 1)[0], y), lambda m, x: (m.net(x), x.sum()))
    if how in ("compiled", "scripted"):
        model.net = (
            torch.jit.script(model.net) if how == "scripted" else torch.compile(model.net, backend="eager")
        )
    stated = {"unpack": lambda b: (b[0], b[1]), "forward": "net", "head": 0}
    adapter = xai.Adapter(**{how: stated[how]} if how in stated else {})
    with pytest.raises(ValueError, match="other inputs"):
        validated(model, adapter=adapter, precision=how if "-" in how else 32)


@pytest.mark.parametrize("change", [lambda y: (y + 1) % 3, lambda y: (y > 0).long(), lambda y: OTHER[:3][y]])
def test_labels_that_the_step_changes(change):
    model = Project(lambda m, x, y: (m(x), change(y)))
    for adapter in (None, xai.Adapter(unpack=(0, 1)), xai.Adapter(forward="ema")):
        with pytest.raises(ValueError, match=r"other labels.*Adapter\(unpack="):
            validated(model, adapter=adapter)
    gives_the_steps_loss(model, adapter=xai.Adapter(unpack=lambda b: (b[0], change(b[1]))))


def with_dropout(m, x):
    return m.net[6](F.dropout(m.net[:6](x), 0.5, training=True))


def in_training_mode(m, x, y):
    return torch.stack([m.train()(x) for _ in range(3)]).mean(0), y


ACCEPTED = {
    "flips": lambda: Project(lambda m, x, y: ((m(x.flip(3)) + m(x)) / 2, y)),
    "flips_in_one_call": lambda: Project(
        lambda m, x, y: (m(torch.cat([x, x.flip(3)])).view(2, -1, 3).mean(0), y)
    ),
    "crops": lambda: Project(lambda m, x, y: (m(x[..., 2:, 2:]) + m(x[..., :-2, :-2]), y)),
    "scales": lambda: Project(lambda m, x, y: (sum(m(F.interpolate(x, n, mode="area")) for n in (4, 8)), y)),
    "dropout_of_inputs": lambda: Project(in_training_mode, lambda m, x: m.net(F.dropout(x, 0.5, m.training))),
    "dropout": lambda: Project(lambda m, x, y: (m(x), y), with_dropout),
    "sampled_dropout": lambda: Project(in_training_mode, lambda m, x: F.dropout(m.net(x), 0.5, m.training)),
    "labelled_rows": lambda: Project(lambda m, x, y: (m(x[y >= 0]), y[y >= 0])),
    "labelled_outputs": lambda: Project(lambda m, x, y: (m(x)[y >= 0], y[y >= 0])),
    "small_batches": lambda: Project(lambda m, x, y: (torch.cat([m(part) for part in x.split(2)]), y)),
    "own_autocast": lambda: Project(lambda m, x, y: (torch.autocast("cpu")(m.forward)(x).float(), y)),
    "repeated_labels": lambda: Project(lambda m, x, y: (m(torch.cat([x, x.flip(3)])), y.repeat(2))),
    "first_rows": lambda: Project(lambda m, x, y: (m(x)[:3], y[:3])),
    "one_by_one": lambda: Project(lambda m, x, y: (m(x).unbind()[0], y.unbind()[0])),
    "smoothed": lambda: Project(lambda m, x, y: (m(x), F.one_hot(y, 3) * 0.9 + 0.1 / 3)),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_steps_that_are_not_refused(name):
    assert validated(ACCEPTED[name]())[1].about["adapter"].startswith("Adapter(unpack=(0, 1), ")


def test_a_forward_that_repeats_only_half_of_the_step_is_refused():
    model = Project(lambda m, x, y: (m(x * 2) / 3, y))
    with pytest.raises(ValueError, match="changes the model's output"):
        validated(model, adapter=xai.Adapter(forward=lambda m, x: m(x * 2)))


def test_an_adapter_may_name_another_network():
    model = moved(Project(lambda m, x, _, y: (m(x), y), lambda m, x: m.net(x * 2)))
    found, _ = validated(model, X, OTHER, Y, adapter=xai.Adapter(forward="ema"))
    assert found["val_calibration/id/nll"] == pytest.approx(F.cross_entropy(model.ema(X), Y).item())


@pytest.mark.parametrize("average", ["micro", "macro"])
def test_a_metric_shows_the_head_and_the_labels(average):
    class Counted(Project):
        def validation_step(self, batch, index):
            self.metric.update(self(batch[0])[1], batch[2])

    model = moved(Counted(None, both))
    model.metric = torchmetrics.Accuracy("multiclass", num_classes=3, average=average)
    found, _ = validated(model, X, OTHER, Y)
    assert found["val_calibration/id/nll"] == pytest.approx(F.cross_entropy(model.net(X), Y).item())


@pytest.mark.parametrize(
    ("kept", "message"),
    [
        (lambda m, x: m(x).softmax(1), None),
        (lambda m, x: m.net[:6](x), None),
        (lambda m, x: m(x * 2).argmax(1).tolist(), "other inputs"),
        (lambda m, x: m.head(m(x)), "other layers"),
        (lambda m, x: m.ema(x), "Adapter(forward='ema')"),
    ],
)
def test_a_step_that_only_keeps_its_outputs(kept, message):
    class Keeps(Project):
        def validation_step(self, batch, index):
            return kept(self, batch[0])

    if message is None:
        assert validated(Keeps(None))[0]["val_calibration/id/nll"] > 0
    else:
        with pytest.raises(ValueError, match=re.escape(message)):
            validated(Keeps(None))


def test_labels_that_are_only_kept_in_a_changed_form():
    class Keeps(Project):
        def validation_step(self, batch, index):
            return self(batch[0]).numpy(), (batch[1] - 1).numpy()

    with pytest.raises(ValueError, match="other labels"):
        validated(Keeps(None), X, Y.clamp(min=1))


def test_what_follows_a_random_model_or_is_taken_from_the_logits_is_not_missed():
    with pytest.raises(ValueError, match="changes the model's output"):
        validated(Project(lambda m, x, y: (m(x) / 2, y), with_dropout))
    with pytest.raises(ValueError, match=r"Adapter\(forward="):
        validated(Project(lambda m, x, offset, y: (m(x) - offset, y)), X, TABLE, Y)


def test_the_advice_for_labels_of_either_sign_suits_a_step_that_takes_them():
    class Margin(Project):
        to_signs = staticmethod(torch.clone)

        def validation_step(self, batch, index):
            self.log("val_loss", F.soft_margin_loss(self(batch[0]), self.to_signs(batch[1])))

    model, signs = Margin(None, lambda m, x: m.net(x)[:, 0] - 1), (Y > 0) * 2.0 - 1
    with pytest.raises(ValueError, match="-1 and 1") as error:
        validated(model, X, signs)
    line = re.search("`adapter=(.*?)`", str(error.value))[1]
    gives_the_steps_loss(model, X, signs, adapter=eval(line, {"Adapter": xai.Adapter}))
    model.to_signs = lambda y: 2.0 * y - 1
    gives_the_steps_loss(model, X, (Y > 0).long())


@pytest.mark.parametrize("unit", [3.0, 1.0])
def test_a_regressor_whose_step_rescales_both_sides_alike(unit):
    class Rescales(Project):
        def validation_step(self, batch, index):
            outputs = self(batch[0])
            self.log("val_loss", F.mse_loss(outputs * 3.0 + 1, batch[1].reshape_as(outputs) * unit + 1))

    model, audit, data = Rescales(None), xai.SurrogateFidelity(shifts={}), toys.loader(X, TABLE)
    if unit == 3:
        [found] = trainer(audit).validate(model, data, verbose=False)
        assert found["val_fidelity/id/rmse_model"] == pytest.approx(found["val_loss"] ** 0.5 / 3)
    else:
        with pytest.raises(ValueError, match="changes the model's output"):
            trainer(audit).validate(model, data, verbose=False)


def test_averaged_weights_that_take_over_later_and_a_doubt_that_waits_for_the_first_step():
    model = Project(lambda m, x, _, y: ((m.ema if m.current_epoch else m)(x), y))
    data = toys.loader(X, OTHER, Y)
    fitted = trainer(xai.Calibration(shifts={}), max_epochs=2, num_sanity_val_steps=0)
    fitted.fit(model, data, data)
    assert metrics_of(fitted)["val_calibration/id/nll"] == pytest.approx(metrics_of(fitted)["val_loss"])


def test_a_watched_step_keeps_its_fused_path():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
            self.head = nn.Linear(4, 3)

        def forward(self, x):
            # Only the fused path gives zeros at the padding.
            padding = (torch.arange(6) > 3).expand(len(x), -1)
            return self.head(self.body(x, src_key_padding_mask=padding).mean(1))

    model, rows = Lit(Encoder()), X[:, 0, :6, :4]
    [plain] = trainer().validate(model, toys.loader(rows, Y), verbose=False)
    assert validated(model, rows, Y)[0]["val_loss"] == plain["val_loss"]


class OneOutput(L.LightningModule):
    def __init__(self, loss, last=nn.Identity):
        super().__init__()
        self.net, self.loss = nn.Sequential(nn.Linear(3, 1), last()), loss

    def forward(self, x):
        return self.net(x)

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss(self(batch[0])[:, 0], batch[1].float()))


def rmse_of(model, labels, adapter=None):
    audit = xai.SurrogateFidelity(shifts={}, adapter=adapter)
    found = trainer(audit).validate(model, toys.loader(TABLE.repeat(4, 1), labels.repeat(4)), verbose=False)
    return found[0]["val_fidelity/id/rmse_model"], audit.report.about["adapter"]


def test_the_loss_shows_a_probability_and_whole_number_quantities():
    gives_the_steps_loss(OneOutput(F.binary_cross_entropy, nn.Sigmoid), TABLE, Y % 2)
    for labels in (Y + 1, Y % 2):
        assert "task='regression'" in rmse_of(OneOutput(F.mse_loss), labels)[1]


@pytest.mark.parametrize(
    ("loss", "link"), [(F.binary_cross_entropy_with_logits, "sigmoid"), (F.poisson_nll_loss, "exp")]
)
def test_a_loss_that_changes_the_unit_is_refused_with_advice_that_works(loss, link):
    model = OneOutput(loss)
    labels = getattr(model(TABLE)[:, 0].detach(), link)()
    with pytest.raises(ValueError, match=rf"model\(x\).{link}\(\)"):
        rmse_of(model, labels)
    adapter = xai.Adapter(forward=lambda model, x: getattr(model(x), link)())
    assert rmse_of(model, labels, adapter)[0] == pytest.approx(0, abs=1e-5)


def test_a_step_that_leaves_samples_out_is_refused_with_advice_that_works():
    model, keep = Project(lambda m, x, y, keep: (m(x)[keep], y[keep])), torch.arange(16) % 4 > 0
    with pytest.raises(ValueError, match="masked_fill"):
        validated(model, X, Y, keep)
    adapter = xai.Adapter(unpack=lambda batch: (batch[0], batch[1].masked_fill(~batch[2], -1)))
    gives_the_steps_loss(model, X, Y, keep, adapter=adapter)


def test_a_loss_that_ignores_a_class_is_refused_but_not_one_for_each_group():
    class Own(Project):
        def validation_step(self, batch, index):
            return self.score(self(batch[0]), batch[1])

    with pytest.raises(ValueError, match="masked_fill"):
        validated(Own(lambda z, y: F.cross_entropy(z, y, ignore_index=int(y[0]))))
    _, report = validated(Own(lambda z, y: sum(F.cross_entropy(z[y == k], y[y == k]) for k in y.unique())))
    assert report.about["adapter"].startswith("Adapter(unpack=(0, 1), ")


def test_a_class_that_the_loss_ignores_is_refused_though_the_first_batch_lacks_it():
    class Ignoring(Project):
        def validation_step(self, batch, index):
            return F.cross_entropy(self(batch[0]), batch[1], ignore_index=2)

    model, labels = Ignoring(None), torch.tensor([0, 1] * 7 + [2, 2])
    with pytest.raises(ValueError, match="ignores the class 2") as refusal:
        validated(model, X, labels)
    adapter = eval(str(refusal.value).split("`")[1].removeprefix("adapter="), {"Adapter": xai.Adapter})
    wanted = F.cross_entropy(model(X), labels, ignore_index=2).item()
    assert validated(model, X, labels, adapter=adapter)[0]["val_calibration/id/nll"] == pytest.approx(wanted)


def test_a_mask_that_multiplies_the_loss_is_refused_but_not_a_weight():
    labels = torch.arange(16.0) % 4 * 1.5
    with pytest.raises(ValueError, match="scores 3 of a batch's 4"):
        rmse_of(OneOutput(lambda out, y: ((out - y).abs() * (y != 0)).mean()), labels)
    model = OneOutput(lambda out, y: ((out - y).abs() * (y + 1)).mean())
    wanted = (model(TABLE)[:, 0] - labels).square().mean().sqrt().item()
    assert rmse_of(model, labels)[0] == pytest.approx(wanted, rel=1e-5)


def test_float_labels_of_minus_one_are_missing_under_a_binary_loss_and_asked_about_without_one():
    model = OneOutput(lambda out, y: F.binary_cross_entropy_with_logits(out[y >= 0], y[y >= 0]))
    labels = torch.arange(16.0) % 3 - 1
    wanted = model.loss(model(TABLE)[:, 0], labels).item()
    assert validated(model, TABLE, labels)[0]["val_calibration/id/nll"] == pytest.approx(wanted)
    with pytest.raises(ValueError, match="-1, 0 and 1"):
        xai.evaluate(model, toys.loader(TABLE, labels), [xai.Calibration()], {})


def test_signs_are_not_passed_over_for_a_weight():
    net, rows = nn.Linear(3, 1), torch.randn(64, 3)
    net.bias.data.zero_()
    data = toys.loader(rows, torch.rand(64), net(rows)[:, 0].detach().sign())
    with pytest.raises(ValueError, match="-1 and 1"):
        xai.evaluate(net, data, [xai.SurrogateFidelity()], {})
