"""The small members of the sweep in benchmarks/architectures.py."""

import runpy
from pathlib import Path

import pytest

pytest.importorskip("transformers")
SWEEP = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "architectures.py"))
CASES = {f"{case.library}/{case.name}": case for case in SWEEP["CASES"]}
QUICK = [
    "timm/resnet18",
    "timm/convnext_atto",
    "timm/deit_tiny_distilled_patch16_224",
    "timm/vit_base_patch16_siglip_224",
    "timm/cait_xxs24_224",
    "timm/swin_tiny_patch4_window7_224",
    "timm/levit_128s",
    "timm/mobilevit_xxs",
    "timm/mixer",
    "torchvision/squeezenet1_1",
    "torchvision/vit",
    "Hugging Face/vit",
    "Hugging Face/swin",
]


@pytest.mark.parametrize("name", QUICK)
def test_the_chosen_layer_gives_the_known_map(name):
    _, _, faults = SWEEP["examine"](CASES[name])
    assert faults == []
