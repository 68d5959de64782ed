"""Trained models and real inputs for the benchmarks."""

import argparse
import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms.functional import center_crop, normalize

import lightning_xai as xai

COMPACT = {"patch_size": 4, "width": 128, "depth": 6, "heads": 4, "mlp_width": 256}
PRETRAINED = {"resnet224": "resnet18.a1_in1k", "vit224": "vit_small_patch16_224.augreg_in21k_ft_in1k"}


def parser(description):
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--data", type=Path, required=True, help="the folder of Parquet data sets")
    options.add_argument("--weights", type=Path, required=True, help="the folder of trained CIFAR-10 weights")
    options.add_argument("--device", default="cpu")
    return options


@dataclass
class Case:
    """A model with normalised images, on one device."""

    model: nn.Module
    pixels: Tensor
    labels: Tensor
    mean: tuple
    std: tuple
    patch: int
    layer: nn.Module

    def __post_init__(self):
        self.images = self.normalised(self.pixels)
        self.adapter = xai.Adapter(mean=self.mean, std=self.std)

    def normalised(self, pixels):
        return normalize(pixels, self.mean, self.std)

    def loader(self, count, images=None):
        images = self.images if images is None else images
        return DataLoader(TensorDataset(images[:count], self.labels[:count]), batch_size=64)


def read_images(path, column, count, side):
    rows = pq.read_table(path).slice(0, count).to_pylist()
    photos = (np.array(Image.open(io.BytesIO(row[column]["bytes"])).convert("RGB")) for row in rows)
    pixels = [center_crop(torch.from_numpy(photo).permute(2, 0, 1), side) for photo in photos]
    return torch.stack(pixels).div(255).contiguous(), torch.tensor([row["label"] for row in rows])


def case(name, args, count):
    """`resnet` and `vit` on CIFAR-10's test set; `resnet224` and `vit224` on ImageNet photographs."""
    if name in PRETRAINED:
        import timm

        # Downloaded, unless the weights folder has a copy.
        local = args.weights / f"{PRETRAINED[name]}.safetensors"
        overlay = {"file": str(local), "custom_load": False} if local.exists() else None
        model = timm.create_model(PRETRAINED[name], pretrained=True, pretrained_cfg_overlay=overlay)
        data = read_images(args.data / "imagenet_sample/sample.parquet", "image", count, 224)
        mean, std, patch = model.pretrained_cfg["mean"], model.pretrained_cfg["std"], 16
    else:
        if name == "resnet":
            model = xai.ResNet18(weights=args.weights / "resnet18_cifar10.safetensors").net
        else:
            model = xai.ViT(**COMPACT, weights=args.weights / "vit_compact_cifar10.safetensors").net
        data = read_images(args.data / "cifar10/test.parquet", "img", count, 32)
        mean, std, patch = xai.CIFAR10DataModule.mean, xai.CIFAR10DataModule.std, 4
    layer = model.layer4 if name.startswith("resnet") else model.blocks[-1].norm1
    return Case(
        model.eval().to(args.device), *(part.to(args.device) for part in data), mean, std, patch, layer
    )
