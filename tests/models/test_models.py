import math

import lightning as L
import pytest
import timm
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from safetensors.torch import save_file
from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_xai.data.cifar10 import CIFAR10DataModule
from lightning_xai.models.convnet import ConvNet
from lightning_xai.models.mlp import MLPRegressor
from lightning_xai.models.reload_check import ReloadCheck
from lightning_xai.models.resnet import ResNet18
from lightning_xai.models.timm_classifier import TimmClassifier
from lightning_xai.models.vit import ViT

COMPACT = {"patch_size": 4, "width": 128, "heads": 4, "mlp_width": 256}
TINY = {"image_size": 8, "patch_size": 4, "width": 8, "depth": 1, "heads": 2, "mlp_width": 8}


def trainer(**settings):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return L.Trainer(**{"accelerator": "cpu", "max_epochs": 1, **quiet, **settings})


def loader(count=8, batch_size=4):
    inputs = torch.rand(count, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(inputs, torch.arange(count) % 2), batch_size)


def test_backbones_have_the_published_sizes():
    assert sum(p.numel() for p in ResNet18().parameters()) == 11_173_962
    assert sum(p.numel() for p in ViT(**COMPACT).parameters()) == 811_146
    net = ViT().net
    assert (net.patch_embed.grid_size, len(net.blocks), net.blocks[0].mlp.fc1.weight.shape) == (
        (4, 4),
        6,
        (1536, 384),
    )


@pytest.mark.parametrize(
    ("build", "file", "accuracy"),
    [(ResNet18, "resnet18", 0.900), (lambda weights: ViT(**COMPACT, weights=weights), "vit_compact", 0.763)],
)
def test_trained_weights_give_their_accuracy(build, file, accuracy, data_root, weights_root):
    model = build(weights=weights_root / f"{file}_cifar10.safetensors")
    images = Subset(CIFAR10DataModule(data_root, download=False).dataset("test"), range(128))
    (result,) = trainer().test(model, DataLoader(images, 64), verbose=False)
    assert result["test_accuracy"] == pytest.approx(
        accuracy, abs=3 * math.sqrt(accuracy * (1 - accuracy) / 128)
    )


def test_a_checkpoint_needs_no_weights_file(tmp_path):
    save_file(ViT(**TINY).net.state_dict(), "start.safetensors")
    model, check = ViT(**TINY, weights="start.safetensors"), ReloadCheck()
    (tmp_path / "start.safetensors").unlink()
    trainer(callbacks=[check]).fit(model, loader(), loader())
    inputs = next(iter(loader()))[0]
    assert torch.equal(ViT.load_from_checkpoint(check.verified).eval()(inputs), model.eval()(inputs))


def test_the_vit_trains_unfused_on_a_cpu_with_the_same_loss():
    model, batch, fused = ViT(**TINY, label_smoothing=0), next(iter(loader())), []
    attention = model.net.blocks[0].attn
    attention.register_forward_hook(lambda module, *_: fused.append(module.fused_attn))
    model.log_dict = lambda *args, **kwargs: None
    torch.testing.assert_close(model.training_step(batch), model.validation_step(batch))
    assert fused == [False, True]


def test_a_pretrained_checkpoint_downloads_nothing(monkeypatch):
    asked, create = [], timm.create_model

    def offline(name, pretrained, num_classes):
        asked.append(pretrained)
        return create(name, num_classes=num_classes)

    monkeypatch.setattr(timm, "create_model", offline)
    check = ReloadCheck()
    trainer(callbacks=[check]).fit(TimmClassifier("test_resnet", classes=["b", "a"]), loader(), loader())
    assert asked == [True, False]
    assert TimmClassifier.load_from_checkpoint(check.verified).classes == ["b", "a"]


def test_bad_weights_are_explained(tmp_path):
    with pytest.raises(FileNotFoundError, match=str(tmp_path / "nowhere")):
        ViT(**TINY, weights="nowhere")
    (tmp_path / "last.ckpt").write_bytes(b"PK" * 20)
    with pytest.raises(ValueError, match="ckpt_path"):
        ViT(**TINY, weights="last.ckpt")
    save_file(ViT(**TINY, num_classes=3).state_dict(), "other.safetensors")
    with pytest.raises(ValueError, match=r"does not fit this ViT: 2 tensors .* 'head\.bias'"):
        ViT(**TINY, weights="other.safetensors")


class Rates(L.Callback):
    def __init__(self):
        self.seen = []

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        self.seen.append(optimizer.param_groups[0]["lr"])


@pytest.mark.parametrize(("epochs", "steps", "warmup"), [(1, 30, 3), (20, 2, 2)])
def test_the_schedule_follows_the_length_of_the_run(epochs, steps, warmup):
    rates, total = Rates(), epochs * steps
    model = ConvNet(width=1, lr=0.01, warmup_epochs=1)
    trainer(max_epochs=epochs, callbacks=[rates], enable_checkpointing=False).fit(model, loader(2 * steps, 2))
    rise = [0.01 * (step + 1) / warmup for step in range(warmup)]
    fall = [0.01 * math.cos(math.pi / 2 * step / (total - warmup)) ** 2 for step in range(total - warmup)]
    assert rates.seen == pytest.approx(rise + fall)


class Forgetful(ConvNet):
    gain = 1.0

    def on_train_batch_end(self, *_):
        self.gain += 1

    def forward(self, inputs):
        return super().forward(inputs) * self.gain


def test_reload_check_finds_state_that_is_not_saved():
    with pytest.raises(RuntimeError, match="does not reload"):
        trainer(callbacks=[ReloadCheck()]).fit(Forgetful(width=2), loader(), loader())


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true", "64-true"])
def test_reload_check_passes_an_earlier_best_checkpoint(precision):
    check, best = ReloadCheck(), ModelCheckpoint(monitor="step", mode="min")
    trainer(max_epochs=2, precision=precision, callbacks=[check, best]).fit(
        ConvNet(width=2), loader(), loader()
    )
    assert "epoch=0" in check.verified


def test_reload_check_allows_for_weight_averaging():
    check = ReloadCheck()
    trainer(max_epochs=2, callbacks=[check, EMAWeightAveraging()]).fit(ConvNet(width=2), loader(), loader())
    assert "epoch=1" in check.verified


def test_reload_check_leaves_training_alone():
    ends = []
    for callbacks in ([], [ReloadCheck()]):
        L.seed_everything(0, verbose=False)
        model = ConvNet(width=2)
        trainer(max_epochs=2, callbacks=callbacks).fit(model, loader(), loader())
        ends.append((model.state_dict(), torch.rand(1)))
    torch.testing.assert_close(*ends, rtol=0, atol=0)


def test_reload_check_says_when_it_checked_nothing():
    with pytest.warns(UserWarning, match="checked nothing"):
        trainer(callbacks=[ReloadCheck()], enable_checkpointing=False).fit(ConvNet(), loader(), loader())


@pytest.mark.parametrize("shape", [(64,), (64, 1)])
def test_the_regressor_learns_a_line_from_plain_loaders(shape):
    L.seed_everything(0, verbose=False)
    inputs = torch.randn(64, 2)
    targets = inputs[:, 0] - 2 * inputs[:, 1]
    model = MLPRegressor(2, hidden=[16], lr=0.05)
    data = DataLoader(TensorDataset(inputs, targets.reshape(shape)), 16)
    trainer(max_epochs=15, enable_checkpointing=False).fit(model, data)
    assert (model(inputs) - targets).square().mean() < 0.02 * targets.var()


@pytest.mark.parametrize("name", ["repvit_m0_9", "levit_128s", "efficientformer_l1", "test_vit"])
def test_a_model_that_was_given_a_new_head_reloads(name):
    model = TimmClassifier(name, pretrained=False)
    model.learn_classes(["a", "b"])
    saver = L.Trainer(accelerator="cpu", logger=False)
    saver.strategy.connect(model)
    saver.save_checkpoint("last.ckpt")
    save_file(model.net.state_dict(), "net.safetensors")
    from_weights = TimmClassifier(name, classes=["a", "b"], weights="net.safetensors")
    for loaded in (TimmClassifier.load_from_checkpoint("last.ckpt"), from_weights):
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
