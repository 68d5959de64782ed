"""Any timm model, with names for its outputs."""

from typing import Any

import timm
from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_model_data_config
from torch import Tensor

from lightning_xai.models.classifier import Classifier, read_weights


class TimmClassifier(Classifier):
    """A timm model. With `ImageFolderDataModule`, training gives it one output for each class folder.

    Args:
        name: A timm name, such as "resnet18.a1_in1k".
        pretrained: Whether to download the published weights.
        classes: The names of the outputs, in order. Checkpoints keep them.
        num_classes: The number of outputs, where they have no names. By default the published head's.
        weights: A safetensors file to load in place of the published weights.
        options: Further arguments for `timm.create_model`, such as `img_size`.
        lr: AdamW's peak learning rate.
        weight_decay: AdamW's weight decay.
        warmup_epochs: The length of the linear warm-up, cut to a tenth of the run.
        label_smoothing: Applied in training only.
    """

    net: Any

    def __init__(
        self,
        name: str,
        pretrained: bool = True,
        classes: list[str] | None = None,
        num_classes: int | None = None,
        weights: str | None = None,
        options: dict[str, Any] | None = None,
        lr: float = 3e-4,
        weight_decay: float = 0.03,
        warmup_epochs: float = 1,
        label_smoothing: float = 0.1,
    ) -> None:
        super().__init__()
        if ":" not in name and not timm.is_model(name):
            raise ValueError(f"timm has no model {name!r}. `timm.list_pretrained()` gives the names.")
        if classes and num_classes not in (None, len(classes)):
            raise ValueError(f"num_classes is {num_classes}, but `classes` has {len(classes)} names.")
        weights = weights and str(weights)
        self.save_hyperparameters()
        self.classes = list(classes) if classes else None
        outputs = len(classes) if classes else num_classes
        download = pretrained and not weights
        self.net = timm.create_model(name, pretrained=download, num_classes=outputs, **(options or {}))
        published = self.net.pretrained_cfg
        self._published_head = download and self.net.num_classes == published.get("num_classes")
        self.untrained = not self._published_head
        if weights:
            stored = read_weights(weights)
            head = stored.get(f"{published['classifier']}.weight")
            self._match_head(stored, len(head) if outputs is None and head is not None else outputs)
            self.load_weights(weights)

    def _match_head(self, weights: dict[str, Tensor], outputs: int | None) -> None:
        """In some of timm's models, a head that was reset has other layers than one that was built."""
        shapes = [
            {name: value.shape for name, value in own.items()} for own in (weights, self.net.state_dict())
        ]
        if outputs and shapes[0] != shapes[1]:
            self.net.reset_classifier(outputs)
            self.net.to(self.device, self.dtype)

    @property
    def preprocessing(self) -> dict[str, Any]:
        """The arguments of `timm.data.create_transform` that the model was published with."""
        settings = resolve_model_data_config(self.net)
        if size := (self.hparams["options"] or {}).get("img_size"):
            sides = (size, size) if isinstance(size, int) else size
            settings["input_size"] = (settings["input_size"][0], *sides)
        return settings

    def published_names(self) -> list[list[str]]:
        """The names that each output of the published head goes by. Empty for any other head."""
        if self.classes or not self._published_head:
            return []
        if own := self.net.pretrained_cfg.get("label_names"):
            return [[name] for name in own]
        if not (subset := infer_imagenet_subset(self.net)):
            return []
        info = ImageNetInfo(subset)
        words = {synset: info.label_name_to_description(synset) for synset in info.label_names()}
        return [[*text.split(", "), text, synset] for synset, text in words.items()]

    def learn_classes(self, classes: list[str]) -> None:
        """Take a new head with one output for each of these names."""
        self.net.reset_classifier(len(classes))
        self.net.to(self.device, self.dtype)
        self.classes, self.untrained, self._published_head = list(classes), True, False

    def setup(self, stage: str) -> None:
        names = getattr(getattr(self.trainer, "datamodule", None), "classes", None)
        if names and len(names) != self.net.num_classes and not self.classes:
            if stage == "fit":
                self.learn_classes([str(name) for name in names])
            elif self._published_head:
                raise ValueError(
                    f"The published head has {self.net.num_classes} outputs and the data {len(names)} "
                    "classes, so its labels mean something else. `fit` the model on the data first."
                )
        self._published_head &= stage != "fit"

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY].update(
            pretrained=False, classes=self.classes, num_classes=self.net.num_classes
        )

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        classes = checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY].get("classes")
        weights = {name.removeprefix("net."): value for name, value in checkpoint["state_dict"].items()}
        self._match_head(weights, len(classes) if classes else self.net.num_classes)
        self.classes, self.untrained, self._published_head = classes, False, False
