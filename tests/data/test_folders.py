import shutil
from pathlib import Path

import lightning as L
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

import lightning_xai as xai
from lightning_xai import Novel, Paired, Unpaired
from lightning_xai.data.digits import DigitsDataModule
from lightning_xai.data.folders import ImageFolderDataModule
from lightning_xai.data.image_files import find_images, read_image
from lightning_xai.models.convnet import ConvNet
from lightning_xai.models.timm_classifier import TimmClassifier
from tests.support.files import write_folders


def trainer():
    return L.Trainer(
        accelerator="cpu", max_epochs=1, logger=False, enable_progress_bar=False, enable_model_summary=False
    )


def labelled(dataset):
    return {Path(path).parent.name: label for path, label in zip(dataset.keys, dataset.labels, strict=True)}


@pytest.fixture
def pretrained(monkeypatch):
    """An ImageNet model, but for the download."""
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **more: create(name, **more))
    return TimmClassifier("test_resnet")


def test_odd_files_read_as_a_viewer_shows_them(tmp_path):
    turned = Image.new("RGB", (4, 2))
    turned.putpixel((0, 0), (255, 0, 0))
    exif = Image.Exif()
    exif[0x0112] = 6  # Shown a quarter turn clockwise.
    turned.save("turned.png", exif=exif)
    assert (read_image("turned.png").size, read_image("turned.png").getpixel((1, 0))) == ((2, 4), (255, 0, 0))
    colours = {
        "grey.PNG": (Image.new("L", (4, 4), 90), (90, 90, 90)),
        "deep.png": (Image.new("I;16", (4, 4), 90 * 257), (90, 90, 90)),
        "clear.png": (Image.new("RGBA", (4, 4), (9, 9, 9, 0)), (255, 255, 255)),
        "print.JPG": (Image.new("CMYK", (4, 4), (255, 0, 0, 0)), (0, 255, 255)),
        "palette.gif": (Image.new("RGB", (4, 4), (0, 51, 255)), (0, 51, 255)),
    }
    for name, (image, colour) in colours.items():
        image.save(name)
        assert read_image(name).getpixel((0, 0)) == pytest.approx(colour, abs=2), name
    for stray in ("notes.txt", "._grey.PNG", ".ipynb_checkpoints/a.png", "__MACOSX/a.png"):
        Path(stray).parent.mkdir(exist_ok=True)
        Path(stray).write_text("no picture")
    assert {Path(file.path).name for file in find_images(tmp_path)} == {"turned.png", *colours}


def test_an_unreadable_file_is_named():
    write_folders("clean/val", "ab", suffix=".jpg")
    cut = Path("clean/val/b/3.jpg")
    cut.write_bytes(cut.read_bytes()[:-200])
    with pytest.raises(ValueError, match=r"3\.jpg"):
        read_image(str(cut))
    cut.write_text("<html>Not found</html>")
    with pytest.raises(ValueError, match=r"3\.jpg"):
        ImageFolderDataModule("clean").setup()


def test_labels_line_up_by_name_in_shifts_and_after_a_checkpoint():
    write_folders("clean", ["ant", "bee", "cat"])
    write_folders("night", ["Cat", "bee"])
    write_folders("later/test", ["cat", "bee"])
    data = ImageFolderDataModule("clean", shifted={"night": "night"}, image_size=16)
    model, fit = TimmClassifier("test_resnet", pretrained=False), trainer()
    fit.fit(model, data)
    assert model(torch.zeros(2, 3, 16, 16)).shape == (2, 3)
    assert labelled(data.shifts["night"].loader.dataset) == {"bee": 1, "Cat": 2}
    train, val = (set(data.dataset(split).keys) for split in ("train", "val"))
    assert (len(train), len(val), len(train | val)) == (12, 3, 15)

    path = fit.checkpoint_callback.best_model_path
    fresh = TimmClassifier("test_resnet", pretrained=False)
    for model, checkpoint in ((TimmClassifier.load_from_checkpoint(path), None), (fresh, path)):
        later = ImageFolderDataModule("later", image_size=16)
        trainer().test(model, later, ckpt_path=checkpoint, verbose=False)
        assert labelled(later.dataset("test")) == {"bee": 1, "cat": 2}


def test_a_published_head_is_matched_by_name_or_refused(pretrained):
    write_folders("known", ["n01443537", "Golden_Retriever", "great white shark", "tench, Tinca tinca"])
    data = ImageFolderDataModule("known")
    data.match(pretrained)
    assert labelled(data.dataset("test")) == {
        "tench, Tinca tinca": 0,
        "n01443537": 1,
        "great white shark": 2,
        "Golden_Retriever": 207,
    }
    assert len(data.dataset("test")) == 20
    for name, message in (
        ("dogs", "name none of the model's 1000"),
        ("0", "name none"),
        ("crane", "134.*517"),
    ):
        write_folders(f"with {name}", [name, "tench"])
        refused = ImageFolderDataModule(f"with {name}")
        with pytest.raises(ValueError, match=message):
            trainer().test(pretrained, refused)
    mapped = ImageFolderDataModule("with crane", class_map={"crane": 517, "tench": "goldfish"})
    mapped.match(pretrained)
    assert labelled(mapped.dataset("test")) == {"crane": 517, "tench": 1}


def test_a_published_head_is_not_scored_on_other_numbered_classes(pretrained):
    with pytest.raises(ValueError, match="1000 outputs and the data 7 classes"):
        trainer().test(pretrained, DigitsDataModule())


def test_a_class_may_be_called_train():
    write_folders("vehicles", ["bus", "train"])
    data = ImageFolderDataModule("vehicles")
    data.setup()
    assert labelled(data.dataset("val")) == {"bus": 0, "train": 1}


def test_outputs_of_unknown_order_are_refused():
    write_folders("clean/val", "ab")
    save_file(timm.create_model("test_resnet", num_classes=2).state_dict(), "own.safetensors")
    for model in (TimmClassifier("test_resnet", weights="own.safetensors"), ConvNet(2)):
        with pytest.raises(ValueError, match="Give `classes`"):
            ImageFolderDataModule("clean").match(model)
        data = ImageFolderDataModule("clean", classes=["b", "a"])
        data.match(model)
        assert labelled(data.dataset("val")) == {"a": 1, "b": 0}


def test_the_model_own_preprocessing_is_used(pretrained):
    write_folders("clean", ["tench", "goldfish"])
    data = ImageFolderDataModule("clean")
    data.match(pretrained)
    own = timm.data.create_transform(**timm.data.resolve_model_data_config(pretrained.net))
    dataset = data.dataset("test")
    assert torch.equal(dataset[0][0], own(Image.open(dataset.keys[0])))
    assert data.mean == pretrained.net.pretrained_cfg["mean"] != ImageFolderDataModule("clean").mean


def test_kinds_of_shifted_folder():
    write_folders("clean", "ab")
    write_folders("blurred", "ab", suffix=".JPG")
    write_folders("other", "bz")
    data = ImageFolderDataModule(
        "clean", shifted={"bare": "other/b"}, paired={"blurred": "blurred"}, novel={"other": "other"}
    )
    data.setup()
    shifts = data.shifts
    assert [type(shift) for shift in shifts.values()] == [Unpaired, Paired, Novel]
    assert len(shifts["bare"].loader.dataset[0]) == 1
    twins = shifts["blurred"].loader.dataset.keys
    assert twins == [
        key.replace("clean", "blurred").replace("png", "JPG") for key in data.dataset("val").keys
    ]

    with pytest.raises(ValueError, match=r"\['z'\].*`novel`"):
        ImageFolderDataModule("clean", shifted={"other": "other"}).setup()
    shutil.rmtree("blurred/a")
    with pytest.raises(ValueError, match="no twin of 1 picture"):
        ImageFolderDataModule("clean", paired={"blurred": "blurred"}).setup()
    with pytest.raises(FileNotFoundError, match="No folder"):
        ImageFolderDataModule("clean", shifted={"night": "nowhere"})
    with pytest.raises(ValueError, match="in no class folder"):
        ImageFolderDataModule("clean/a")


def test_a_shift_that_lacks_a_class_is_pointed_out():
    write_folders("photos", ["cat", "dog"])
    write_folders("night", ["Dog"])
    with pytest.warns(UserWarning, match="'night' lacks 1 of the 2 clean classes, such as 'cat'"):
        ImageFolderDataModule("photos", shifted={"night": "night"}).setup()


def test_fitting_the_surrogate_on_the_training_pictures_keeps_a_loaded_head(no_page):
    write_folders("photos/train", ["ant", "bee"])
    write_folders("photos/test", ["ant", "bee"])
    save_file(
        TimmClassifier("test_resnet", pretrained=False, num_classes=2).net.state_dict(), "w.safetensors"
    )
    model = TimmClassifier("test_resnet", pretrained=False, weights="w.safetensors")
    head, tester = model.net.get_classifier(), trainer()
    tester.callbacks.append(audit := xai.SurrogateFidelity(fit_on="train", shifts={}))
    tester.test(model, ImageFolderDataModule("photos", classes=["ant", "bee"], image_size=32), verbose=False)
    assert model.net.get_classifier() is head and audit.report.scalars()
