"""Each guess ends in a field of the adapter, and that field overrides it."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lightning_xai as xai
from tests.support import toys
from tests.support.trainers import cheap, same, scalars

X, Y = toys.images(9), toys.labels(9)


def detected(model, data, adapter=None):
    class Looks(xai.Calibration):
        def prepare(self, run):
            self.filled = run.adapter

        def observe(self, probe):
            return {}

        summarise = describe = lambda self, summary: ()

    xai.evaluate(model, data, [audit := Looks()], {}, adapter)
    return audit.filled


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = toys.cnn(), toys.vit()

    def forward(self, image):
        image = image.movedim(-1, 1)
        return {"aux": self.second(image), "logits": self.first(image).softmax(1)}


def test_the_filled_in_adapter_holds_every_guess_and_gives_the_same_numbers():
    data = [{"image": X.movedim(1, -1), "label": Y}]
    filled = detected(TwoHeads(), data)
    assert replace(filled, forward=None, unpack=None) == xai.Adapter(
        output="probabilities",
        mean=0,
        std=1,
        task="classification",
        modality="image",
        head="logits",
        channels="last",
        class_names="0 1 2".split(),
    )
    assert filled.forward(TwoHeads(), filled.unpack(data[0])[0]).keys() == {"aux", "logits"}
    same(scalars(TwoHeads(), data, adapter=filled), scalars(TwoHeads(), data), 0)


def test_head_picks_an_output_and_a_wrong_one_lists_the_choices():
    data = [(X.movedim(1, -1), Y)]
    same(scalars(TwoHeads(), data, adapter=xai.Adapter(head="aux")), scalars(toys.vit(), [(X, Y)]), 1e-4)
    with pytest.raises(ValueError, match="one of: 'aux', 'logits'"):
        scalars(TwoHeads(), data, adapter=xai.Adapter(head="main"))


def test_task_overrides_what_the_labels_suggest():
    torch.manual_seed(0)
    model, rows, counts = nn.Linear(4, 1), torch.randn(20, 4), torch.randint(2, (20,))
    report = xai.evaluate(
        model, [(rows, counts)], [xai.SurrogateFidelity()], {}, xai.Adapter(task="regression")
    )
    expected = F.mse_loss(model(rows)[:, 0], counts.float()).sqrt().item()
    assert report.scalars()["fidelity/id/rmse_model"] == pytest.approx(expected)
    found = scalars(model, [rows], cheap(shifts={}), adapter=xai.Adapter(task="classification"))
    assert found["calibration/id/confidence"] == pytest.approx(model(rows).abs().sigmoid().mean().item())


@pytest.mark.parametrize(
    ("shape", "options", "features"),
    [
        ((8, 8), {}, 64),
        ((8, 8), {"modality": "table"}, 64),
        ((16, 32), {}, 512),
        ((16, 32), {"modality": "image"}, 4 * 8),
        ((16, 8, 3), {}, 8 * 4),
        ((16, 8, 3), {"channels": "first"}, 8 * 3),
        ((16, 8, 3), {"modality": "table"}, 384),
    ],
)
def test_modality_and_channels_override_what_the_shape_suggests(shape, options, features):
    inputs = torch.rand(2, *shape)
    model = nn.Sequential(nn.Flatten(), nn.Linear(inputs[0].numel(), 3))
    assert len(xai.explain(model, inputs, "random", adapter=xai.Adapter(**options))[0].unique()) == features


def test_names_reach_the_report():
    adapter = xai.Adapter(class_names=["no", "yes"], feature_names=["age", "height", "pulse"])
    report = xai.evaluate(nn.Linear(3, 2), [torch.randn(9, 3)], cheap(shifts={}), adapter=adapter)
    assert [sorted(section.grids[0].rows) for section in report.sections] == [
        ["age", "height", "pulse"],
        ["no", "yes"],
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "ranking"}, "classification, regression"),
        ({"modality": nn.Linear}, "image, table, text"),
        ({"channels": 1}, "first, last, none"),
        ({"task": "regression", "output": "logits"}, "contradicts"),
        ({"class_names": "abc"}, "list of names"),
    ],
)
def test_a_bad_field_is_refused_at_construction(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        xai.Adapter(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"modality": "text"}, "not text data"),
        ({"modality": "image"}, "not image data"),
        ({"class_names": ["a"]}, "1 `class_names`, and the model needs 2"),
        ({"feature_names": ["a"]}, "1 `feature_names`, and the model needs 3"),
    ],
)
def test_a_field_that_does_not_fit_the_model_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        detected(nn.Linear(3, 2), [torch.randn(9, 3)], xai.Adapter(**options))


def test_a_saved_detector_reads_the_model_as_it_was_fitted():
    audit, images = xai.EarlyWarning(save_to="detector.safetensors"), toys.images(12).movedim(1, -1)
    report = xai.evaluate(TwoHeads(), [images], [audit], {}, xai.Adapter(head="aux", modality="table"))
    scored = report.samples.query("stat == 'score'").dropna(subset="value")
    verdict = xai.Detector.load("detector.safetensors")(TwoHeads(), images[scored["index"].tolist()])
    assert verdict.score.tolist() == pytest.approx(scored.value.tolist(), rel=1e-3)
