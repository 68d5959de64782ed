"""Small seeded models and data that many tests share."""

import timm
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def cnn(classes=3, activation=nn.ReLU):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        activation(),
        nn.Conv2d(8, 8, 3, stride=2, padding=1),
        activation(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(32, classes),
    ).eval()


def vit(img_size=16, **options):
    torch.manual_seed(0)
    return timm.models.VisionTransformer(
        img_size=img_size, patch_size=4, embed_dim=32, depth=2, num_heads=2, num_classes=3, **options
    ).eval()


def images(count=4, size=(16, 16), seed=0):
    return torch.rand(count, 3, *size, generator=torch.Generator().manual_seed(seed))


def labels(count=4, classes=3, seed=0):
    return torch.randint(classes, (count,), generator=torch.Generator().manual_seed(seed))


def loader(*tensors, batch_size=4, **options):
    return DataLoader(TensorDataset(*tensors), batch_size=batch_size, **options)


def image_loader(count=12, seed=0, **options):
    return loader(images(count, seed=seed), labels(count, seed=seed), **options)


class Square(nn.Module):
    """Its gradient is the input, times a sign."""

    def __init__(self, sign=1.0):
        super().__init__()
        self.sign = sign

    def forward(self, x):
        total = self.sign * x.square().flatten(1).sum(1) / 2
        return torch.stack([total, total - 1], 1)


class Calls(nn.Module):
    def __init__(self, forward, classes=3):
        super().__init__()
        self.net, self.other, self.call = cnn(classes), nn.Linear(32, 7), forward

    def forward(self, x):
        return self.call(self, x)
