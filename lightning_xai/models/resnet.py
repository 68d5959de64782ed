"""ResNet-18 for small images."""

from torch import nn
from torchvision.models import resnet18

from lightning_xai.models.classifier import Classifier


class ResNet18(Classifier):
    """torchvision's ResNet-18 with a 3x3 stride-1 stem and no max-pool, for 32-pixel images.

    Args:
        num_classes: The number of outputs.
        weights: A safetensors file to start from, with torchvision's keys.
        lr: AdamW's peak learning rate.
        weight_decay: AdamW's weight decay.
        warmup_epochs: The length of the linear warm-up, cut to a tenth of the run.
        label_smoothing: Applied in training only.
    """

    channels_last = True

    def __init__(
        self,
        num_classes: int = 10,
        weights: str | None = None,
        lr: float = 1e-3,
        weight_decay: float = 0.03,
        warmup_epochs: float = 5,
        label_smoothing: float = 0.1,
    ) -> None:
        super().__init__()
        weights = weights and str(weights)
        self.save_hyperparameters()
        self.net = resnet18(num_classes=num_classes)
        self.net.conv1 = nn.Conv2d(3, 64, kernel_size=3, padding=1, bias=False)
        self.net.maxpool = nn.Identity()
        if weights:
            self.load_weights(weights)
