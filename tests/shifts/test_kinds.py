"""The kinds of shift, and the normalisation that corruptions must undo."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import data
from torchvision.transforms import Compose, Normalize, v2

import lightning_xai as xai
from tests.support import toys
from tests.support.trainers import NOISE, Lit, cheap, fit, same, scalars, trainer

pytestmark = pytest.mark.usefixtures("no_page")
X, Y = toys.images(8), toys.labels(8)
CLEAN = toys.loader(X, Y)
MEAN, STD = (0.5, 0.4, 0.3), (0.2, 0.25, 0.3)
normalise = Normalize(MEAN, STD)


class Images(data.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return self.transform(X[index]), Y[index]


def noisy(**options):
    return [xai.Calibration(shifts=NOISE, **options)]


@pytest.fixture(scope="module")
def in_pixels():
    """A model that normalises for itself sees corrupted pixels by construction."""
    return scalars(nn.Sequential(normalise, toys.cnn()), CLEAN, noisy())


NORMALISED = {
    "transform": lambda: data.DataLoader(Images(Compose([normalise]))),
    "v2": lambda: data.DataLoader(Images(v2.Compose([v2.Normalize(MEAN, STD)]))),
    "subset": lambda: data.DataLoader(data.Subset(Images(normalise), range(8))),
    "concat": lambda: data.DataLoader(data.ConcatDataset([Images(normalise)])),
    "closure": lambda: data.DataLoader(Images(lambda x: normalise(x))),
    "collate": lambda: data.DataLoader(
        CLEAN.dataset, collate_fn=lambda items: data.default_collate([(normalise(x), y) for x, y in items])
    ),
}


@pytest.mark.parametrize("where", NORMALISED)
def test_corruptions_undo_the_datas_normalisation(where, in_pixels):
    same(scalars(toys.cnn(), NORMALISED[where](), noisy()), in_pixels, 1e-6)


def test_an_unknown_normalisation_is_asked_for(in_pixels):
    loader = toys.loader(normalise(X), Y)
    with pytest.raises(ValueError, match=r"Adapter\(mean="):
        scalars(toys.cnn(), loader, noisy())
    with pytest.warns(UserWarning, match="default corruptions were left out"):
        scalars(toys.cnn(), loader, [xai.Calibration()])
    same(scalars(toys.cnn(), loader, noisy(adapter=xai.Adapter(mean=MEAN, std=STD))), in_pixels, 1e-6)


def normalising_hook(self, batch, dataloader_idx):
    images = batch[0].flip(3) if self.trainer.training else batch[0]
    return (images - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1), batch[1]


@pytest.mark.parametrize("hook", ["on_before_batch_transfer", "on_after_batch_transfer"])
def test_normalisation_in_batch_hooks(hook, in_pixels):
    model = type("Hooked", (Lit,), {hook: normalising_hook})()
    same(scalars(model, CLEAN, noisy()), in_pixels)
    methods = {hook: normalising_hook, "val_dataloader": lambda self: CLEAN, "shifts": NOISE}
    audit = xai.Calibration()
    trainer(audit).validate(Lit(), type("Data", (L.LightningDataModule,), methods)(), verbose=False)
    same(audit.report.scalars(), in_pixels)
    assert audit.report.notes == []
    fit(audit := noisy()[0], model=model, val=CLEAN)
    same(audit.report.scalars(), scalars(nn.Sequential(normalise, model.net), CLEAN, noisy()))


def test_a_paired_loader_equals_the_transform_that_made_it():
    twins = toys.loader(X.flip(3), F.one_hot(Y, 3), batch_size=3, shuffle=True)
    paired, computed = ({"flip": shift} for shift in (xai.Paired(twins), xai.Transform(lambda x: x.flip(3))))
    same(*(scalars(toys.cnn(), CLEAN, cheap(shifts=shifts, max_samples=5)) for shifts in (paired, computed)))


@pytest.mark.parametrize("twins", [toys.loader(X[:6], Y[:6]), toys.loader(X, Y.roll(1)), [(X[:6], Y[:6])]])
def test_paired_loaders_must_line_up(twins):
    with pytest.raises(ValueError, match="do not line up"):
        scalars(toys.cnn(), CLEAN, cheap(shifts={"twins": xai.Paired(twins)}))


def test_foreign_labels_point_to_novel_where_every_prediction_is_wrong():
    other = toys.loader(toys.images(8, seed=1), Y + 5)
    with pytest.raises(ValueError, match=r"Novel\(loader\)"):
        scalars(toys.cnn(), CLEAN, cheap(shifts={"other": xai.Unpaired(other)}))
    found = scalars(toys.cnn(), CLEAN, cheap(shifts={"other": xai.Novel(other)}))
    assert found["calibration/other/ece"] == pytest.approx(found["calibration/other/confidence"])
    assert not {"calibration/other/accuracy", "drift/other/saliency/iou"} & set(found)


def test_an_unpaired_loader_may_have_no_labels_and_more_samples():
    other = toys.images(70, seed=1)
    found = scalars(toys.cnn(), CLEAN, cheap(shifts={"other": xai.Unpaired(data.DataLoader(other, 16))}))
    assert found["calibration/other/confidence"] == pytest.approx(
        toys.cnn()(other).softmax(1).amax(1).mean().item()
    )
    assert "calibration/other/ece" not in found


@pytest.mark.parametrize("fn", [lambda x: x.mul_(0.5), lambda batch: {"image": batch["image"] * 0.5}])
def test_with_dict_batches_a_transform_takes_the_tensor_or_the_dict(fn):
    found = scalars(toys.cnn(), [{"image": X, "label": Y}], cheap(shifts={"dim": xai.Transform(fn)}))
    same(found, scalars(toys.cnn(), CLEAN, cheap(shifts={"dim": xai.Paired([(X * 0.5, Y)])})))


def test_a_random_transform_is_keyed_by_sample():
    def confidences(count):
        audit = xai.Calibration(shifts={"random": xai.Transform(torch.rand_like)}, max_samples=count)
        rows = xai.evaluate(toys.cnn(), CLEAN, [audit]).samples.query(
            "split == 'random' and stat == 'confidence'"
        )
        return dict(zip(rows["index"], rows["value"], strict=True))

    few, many = confidences(3), confidences(8)
    same(few, {index: many[index] for index in few}, 1e-7)
    assert len(set(many.values())) == 8


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 9, 21), (5, 8, 8), (2, 4, 4)])
def test_default_shifts_suit_any_image(shape):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(shape[0], 3, 3), nn.AdaptiveMaxPool2d(1), nn.Flatten())
    found = scalars(model, [(torch.rand(8, *shape), Y)], [xai.Calibration()])
    assert found["calibration/contrast/nll"] != found["calibration/id/nll"]


def test_an_audits_own_shifts_beat_the_common_ones_and_empty_means_none():
    audits = [xai.Calibration(), xai.Calibration(name="none", shifts={})]
    splits = {tuple(key.split("/")[:2]) for key in scalars(toys.cnn(), CLEAN, audits, shifts=NOISE)}
    assert splits == {("calibration", "id"), ("calibration", "noise"), ("none", "id")}
