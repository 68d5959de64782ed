"""A user's own pictures, in a folder for each class."""

import hashlib
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, create_transform
from torch import nn

from lightning_xai.core.shift import Shift
from lightning_xai.data.base import ShiftDataModule, corruption_shifts
from lightning_xai.data.class_names import match_outputs
from lightning_xai.data.image_files import File, find_images, opened, read_image
from lightning_xai.data.images import Images
from lightning_xai.shifts.loaded import Novel, Paired, Unpaired

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= {"val": "val", "valid": "val", "validation": "val"}
IMAGENET = {"input_size": (3, 224, 224), "mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}


class ImageFolderDataModule(ShiftDataModule):
    """Clean and shifted folders of pictures. Labels line up with the model's outputs by name.

    Args:
        root: Holds a folder for each class, or the folders train, val and test, which hold those.
        shifted: Names and folders of other pictures of the model's classes, labelled or not.
        paired: Names and folders of altered copies of the audited pictures, under the same file names.
        novel: Names and folders of pictures of other classes.
        corruptions: Conditions such as "gaussian_noise_3".
        ladder: All 15 corruptions at 5 severities, in place of `corruptions`.
        classes: The names of the model's outputs, in order, for a model that does not know them.
        class_map: The output, by name or number, of each folder whose own name does not say it.
        val_fraction: The share of each class that is held out where there is no val folder.
        image_size: The side of the model's input. By default the checkpoint's, or the model's own.
        augment: Whether to train with crops and flips.
        batch_size: Images in a batch.
        num_workers: Loader processes. By default none on a CPU, and up to 12 for a GPU.
    """

    def __init__(
        self,
        root: str,
        shifted: dict[str, str] | None = None,
        paired: dict[str, str] | None = None,
        novel: dict[str, str] | None = None,
        corruptions: Sequence[str] = (),
        ladder: bool = False,
        classes: list[str] | None = None,
        class_map: dict[str, int | str] | None = None,
        val_fraction: float = 0.2,
        image_size: int | None = None,
        augment: bool = True,
        batch_size: int = 32,
        num_workers: int | None = None,
    ) -> None:
        super().__init__(batch_size, num_workers)
        if not 0 < val_fraction <= 1:
            raise ValueError(f"val_fraction must be above 0 and at most 1, not {val_fraction}.")
        self.root = Path(root).expanduser()
        self.corruptions = corruption_shifts(corruptions, ladder)
        self.shifted, self.paired, self.novel = shifted or {}, paired or {}, novel or {}
        names = [*self.corruptions, *self.shifted, *self.paired, *self.novel]
        if twice := {name for name in names if names.count(name) > 1}:
            raise ValueError(f"Two shifts are named {twice.pop()!r}. Rename one.")
        self.class_map = {str(folder): output for folder, output in (class_map or {}).items()}
        self.val_fraction, self.image_size, self.augment = val_fraction, image_size, augment
        self._outputs = [[name] for name in classes or []]
        self._preprocessing: dict[str, Any] = IMAGENET
        self._published = False
        self._clean = self._find_clean()
        self.holdout = {"source": str(self.root.resolve()), "val_fraction": val_fraction}
        self._other = {
            name: find_images(Path(folder).expanduser())
            for name, folder in (self.shifted | self.paired | self.novel).items()
        }

    def _find_clean(self) -> dict[str, list[File]]:
        folders = {SPLITS.get(path.name.lower()): path for path in self.root.glob("*") if path.is_dir()}
        splits = {split: find_images(folder) for split, folder in folders.items() if split}
        if None in folders and all(not files[0].folder for files in splits.values()):
            splits = {}  # Classes such as bus, car and train.
        for files in (splits := splits or {"train": find_images(self.root)}).values():
            if loose := [file.path for file in files if not file.folder]:
                raise ValueError(f"{loose[0]} is in no class folder. Give each class a folder of its own.")
        return splits

    @property
    def classes(self) -> list[str]:
        return [names[0] for names in self._outputs]

    @property
    def mean(self) -> Sequence[float]:
        return self._preprocessing["mean"]

    @property
    def std(self) -> Sequence[float]:
        return self._preprocessing["std"]

    def setup(self, stage: str | None = None) -> None:
        if self.trainer is not None:
            # An audit may set up "fit" during a test, to read the training pictures.
            self.match(self.trainer.lightning_module, training=self.trainer.state.fn == "fit")
        elif not self._outputs:
            self.match(None)
        if stage == "fit":
            self.dataset("train")
        # Bad names and files are reported now, not after an epoch.
        audited = self.dataset(self.audited_split).keys
        _ = self.shifts
        for path in [*audited, *(file.path for files in self._other.values() for file in files)]:
            with opened(path):
                pass
        self._warn_of_other_classes()
        if "val" not in self._clean and len(audited) < len(self._clean.get("train", ())):
            rank_zero_info(f"Auditing on {len(audited)} pictures of {self.root} that training leaves out.")

    def _warn_of_other_classes(self) -> None:
        clean = set(self.dataset(self.audited_split).labels or ())
        for name, folder in self.shifted.items():
            files = self._other[name]
            labels = self._images(files, folder, labelled=bool(files[0].folder)).labels
            if labels and (lacking := sorted(clean - set(labels))):
                rank_zero_warn(
                    f"The shift {name!r} lacks {len(lacking)} of the {len(clean)} clean classes, such as "
                    f"{self.classes[lacking[0]]!r}. Its scores can differ from the clean ones by that alone."
                )

    def match(self, model: nn.Module | None, training: bool = False) -> None:
        """Take the model's preprocessing and class names, or give it the folders'. A Trainer does this."""
        self._preprocessing = getattr(model, "preprocessing", IMAGENET)
        published: list[list[str]] = [] if training else getattr(model, "published_names", list)()
        self._published = bool(published)
        learn = getattr(model, "learn_classes", None)
        blank = model is None or training or (learn is not None and getattr(model, "untrained", False))
        if own := getattr(model, "classes", None):
            self._outputs = [[name] for name in own]
        elif published:
            self._outputs = published
        elif not self._outputs:
            if not blank and (learn or "train" not in self._clean):
                raise ValueError(
                    "The model does not say which class each of its outputs is, and a guess could make the "
                    "accuracy wrong. Give `classes`: the folder names in the order of the outputs."
                )
            files = self._clean.get("train") or next(iter(self._clean.values()))
            names = {str(self.class_map.get(file.folder, file.folder)) for file in files}
            if len(names) < 2:
                raise ValueError(
                    f"{self.root} has one class folder, {names.pop()!r}. A classifier needs two."
                )
            self._outputs = [[name] for name in sorted(names)]
        if learn and blank and not own:
            learn(self.classes)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"classes": self.classes, "image_size": self.image_size}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._outputs = [[name] for name in state_dict["classes"]]
        self.image_size = self.image_size or state_dict["image_size"]

    def _files(self, split: str) -> list[File]:
        if split == "train" and split not in self._clean:
            raise ValueError(f"{self.root} has no train folder. Add one, or audit with `test`.")
        if split == "test" and split not in self._clean:
            split = "val"
        if split == "test" or "val" in self._clean or "train" not in self._clean:
            return self._clean.get(split) or self._clean["test"]
        if self._published:  # The model saw none of these pictures, so none needs holding out.
            return self._clean["train"]
        held: set[File] = set()
        for _, group in groupby(self._clean["train"], key=lambda file: file.folder):
            # An order that needs no seed and survives moving the folder.
            files = sorted(
                group, key=lambda file: hashlib.sha256(file.name.encode(errors="replace")).digest()
            )
            held.update(files[: max(len(files) > 1, round(self.val_fraction * len(files)))])
        chosen = [file for file in self._clean["train"] if (file in held) == (split == "val")]
        if not chosen:
            raise ValueError(
                f"val_fraction={self.val_fraction} leaves {self.root} no pictures for {split!r}."
            )
        return chosen

    def _images(
        self, files: list[File], where: object, labelled: bool = True, training: bool = False
    ) -> Images:
        settings = dict(self._preprocessing)
        if self.image_size:
            settings["input_size"] = (3, self.image_size, self.image_size)
        transform = create_transform(**settings, is_training=training, scale=(0.5, 1.0), color_jitter=0.0)
        labels = None
        if labelled:
            outputs = match_outputs(
                (file.folder for file in files), self._outputs, self.class_map, str(where)
            )
            labels = [outputs[file.folder] for file in files]
        return Images(read_image, [file.path for file in files], labels, transform)

    def dataset(self, split: str) -> Images:
        return self._images(self._files(split), self.root, training=split == "train" and self.augment)

    @property
    def shifts(self) -> dict[str, Shift]:
        shifts = dict(self.corruptions)
        for name, folder in self.shifted.items():
            files = self._other[name]
            loose = [file.path for file in files if not file.folder]
            if 0 < len(loose) < len(files):
                raise ValueError(f"{loose[0]} is in no class folder, though others are. Label all, or none.")
            shifts[name] = Unpaired(self.loader(self._images(files, folder, labelled=not loose)))
        for name, folder in self.paired.items():
            if twins := self._twins(name):
                shifts[name] = Paired(self.loader(self._images(twins, folder)))
        for name, folder in self.novel.items():
            shifts[name] = Novel(self.loader(self._images(self._other[name], folder, labelled=False)))
        return shifts

    def _twins(self, name: str) -> list[File]:
        copies = {(file.folder, file.name): file for file in self._other[name]}
        if len(copies) < len(self._other[name]):
            raise ValueError(
                f"Two pictures in {self.paired[name]} differ only in their extension. Rename one."
            )
        clean = self._files(self.audited_split)
        lacking = [file.path for file in clean if (file.folder, file.name) not in copies]
        if not lacking:
            return [copies[file.folder, file.name] for file in clean]
        other = "val" if self.audited_split == "test" else "test"
        if all((file.folder, file.name) in copies for file in self._files(other)):
            rank_zero_info(
                f"The shift {name!r} has twins of the {other} pictures only, so it is left out here."
            )
            return []
        raise ValueError(
            f"{self.paired[name]} has no twin of {len(lacking)} picture(s), such as {lacking[0]}. Twins "
            "share their class folder and file name; list a folder of other pictures under `shifted`."
        )
