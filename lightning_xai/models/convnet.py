"""A network small enough to train in seconds."""

from itertools import pairwise

from torch import nn

from lightning_xai.models.classifier import Classifier


class ConvNet(Classifier):
    """Three convolutions and a linear head: the demo's model.

    Args:
        num_classes: The number of outputs.
        channels: The input's channels.
        width: Channels of the first convolution, doubled by each further one.
        lr: AdamW's peak learning rate.
        weight_decay: AdamW's weight decay.
        warmup_epochs: The length of the linear warm-up, cut to a tenth of the run.
        label_smoothing: Applied in training only.
    """

    def __init__(
        self,
        num_classes: int = 10,
        channels: int = 3,
        width: int = 16,
        lr: float = 1e-2,
        weight_decay: float = 0.03,
        warmup_epochs: float = 1,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential()
        for block, (into, out) in enumerate(pairwise([channels, width, 2 * width, 4 * width])):
            convolution = nn.Conv2d(into, out, 3, stride=2 if block < 2 else 1, padding=1, bias=False)
            self.net.extend(nn.Sequential(convolution, nn.BatchNorm2d(out), nn.ReLU()))
        self.net.extend(
            nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16 * width, num_classes))
        )
