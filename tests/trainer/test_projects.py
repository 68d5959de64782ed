"""Three projects as their authors would write them. The callbacks are the only line that is added."""

import lightning as L
import numpy as np
import pytest
import pytorch_lightning as pl
import timm
import timm.optim
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import WeightAveraging
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn
from torch.optim.swa_utils import get_ema_avg_fn
from torch.utils.data import DataLoader, Dataset, random_split
from torchvision import transforms
from torchvision.datasets import ImageFolder

import lightning_xai as xai
from tests.support.trainers import QUIET, metrics_of

pytestmark = pytest.mark.usefixtures("no_page")
DIGITS = load_digits()
PICTURES = [Image.fromarray((image * 15).astype(np.uint8)) for image in DIGITS.images[:40]]


def check(trainer, callbacks, explainers, tolerance=1e-5):
    report, metrics = callbacks[0].report, metrics_of(trainer)
    assert report.notes == []
    assert [section.name for section in report.sections] == ["drift", "calibration", "stability", "fidelity"]
    assert metrics["val_calibration/id/nll"] == pytest.approx(metrics["val_loss"], abs=tolerance)
    for explainer in explainers:
        assert 0 <= metrics[f"val_drift/gaussian_noise/{explainer}/iou"] <= 1
    return report


class Digits(Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return len(PICTURES)

    def __getitem__(self, index):
        return self.transform(PICTURES[index]), int(DIGITS.target[index])


class Tutorial(pl.LightningModule):
    def __init__(self, hidden_size=32):
        super().__init__()
        self.save_hyperparameters()
        self.transform = transforms.Compose(
            [transforms.Resize(28), transforms.ToTensor(), transforms.Normalize((0.1307,), (0.3081,))]
        )
        self.model = nn.Sequential(
            nn.Linear(28 * 28, hidden_size), nn.ReLU(), nn.Dropout(0.1), nn.Linear(hidden_size, 10)
        )
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=10)

    def forward(self, x):
        return F.log_softmax(self.model(x), dim=1)

    def training_step(self, batch, batch_idx):
        x, y = batch
        return F.nll_loss(self(x.view(x.size(0), -1)), y)

    def validation_step(self, batch, batch_idx):
        x, y = batch
        logits = self(x.view(x.size(0), -1))
        self.accuracy(logits, y)
        self.log_dict({"val_loss": F.nll_loss(logits, y), "val_acc": self.accuracy})

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def setup(self, stage):
        self.train_set, self.val_set = random_split(Digits(self.transform), [32, 8])

    def train_dataloader(self):
        return DataLoader(self.train_set, batch_size=8, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val_set, batch_size=8)


def test_mnist_tutorial():
    torch.manual_seed(0)
    callbacks = xai.default_callbacks()
    trainer = pl.Trainer(callbacks=callbacks, **QUIET)
    trainer.fit(Tutorial())
    report = check(trainer, callbacks, ["saliency"])
    assert report.scalars()["calibration/id/accuracy"] == metrics_of(trainer)["val_acc"]


class FineTune(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone = timm.create_model("test_resnet", num_classes=2, drop_path_rate=0.1)
        self.backbone.conv1.requires_grad_(False)
        self.backbone.set_grad_checkpointing()
        self.mixup = timm.data.Mixup(num_classes=2)

    def forward(self, x):
        return self.backbone(x.to(memory_format=torch.channels_last))

    def training_step(self, batch, batch_idx):
        x, y = self.mixup(*batch)
        return F.cross_entropy(self(x), y)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return timm.optim.create_optimizer_v2(self, "adamw", lr=1e-2)


def test_timm_fine_tune_with_ema_and_mixed_precision(tmp_path):
    torch.manual_seed(0)
    for number, picture in enumerate(PICTURES[:4]):
        (folder := tmp_path / ("odd" if number % 2 else "even")).mkdir(exist_ok=True)
        picture.save(folder / f"{number}.png")
    train, val = (
        DataLoader(ImageFolder(tmp_path, timm.data.create_transform(32, is_training=training)), 2, training)
        for training in (True, False)
    )
    callbacks = xai.default_callbacks()
    ema = WeightAveraging(avg_fn=get_ema_avg_fn(0.9))
    trainer = L.Trainer(callbacks=[*callbacks, ema], precision="bf16-mixed", **QUIET)
    trainer.fit(FineTune(), train, val)
    assert check(trainer, callbacks, ["saliency", "grad_cam"], 0.01).about["classes"] == ["even", "odd"]


class HuggingFace(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, pixel_values, labels=None):
        return self.model(pixel_values=pixel_values, labels=labels)

    def training_step(self, batch, batch_idx):
        return self(**batch).loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self(**batch).loss)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def test_hugging_face_classifier_with_dict_batches():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    config = transformers.ViTConfig(
        image_size=16,
        patch_size=4,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=32,
        id2label={0: "even", 1: "odd"},
    )

    def collate(examples):
        batch = processor([example["image"].convert("RGB") for example in examples], return_tensors="pt")
        batch["labels"] = torch.tensor([example["label"] for example in examples])
        return batch

    examples = [{"image": picture, "label": number % 2} for number, picture in enumerate(PICTURES[:6])]
    loader = DataLoader(examples, batch_size=3, collate_fn=collate)
    callbacks = xai.default_callbacks()
    trainer = L.Trainer(callbacks=callbacks, **QUIET)
    trainer.fit(HuggingFace(transformers.ViTForImageClassification(config)), loader, loader)
    assert check(trainer, callbacks, ["saliency", "attention_rollout"]).about["classes"] == ["even", "odd"]
