"""What the faster view buys: the time of an audit without it, over the time with it, set-up included."""

import warnings
from functools import partial

import subjects
import timm
import torch
from meter import measure
from torch import nn

import lightning_xai as xai
from lightning_xai.core.model import view


def models(args):
    """Each with its inputs. Speed does not depend on the weights, so most have random ones."""
    for name in ("resnet", "vit"):
        case = subjects.case(name, args, 64)
        yield f"CIFAR {name}, 32 px", case.model, case.images
    for name in ("resnet18", "mobilenetv3_large_100", "convnext_atto", "vit_tiny_patch16_224"):
        yield f"{name}, 224 px", timm.create_model(name), torch.randn(8, 3, 224, 224)
    yield "demo's ConvNet, 32 px", xai.ConvNet().net, torch.randn(256, 3, 32, 32)
    wide = nn.Sequential(
        nn.Linear(100, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)
    )
    yield "MLP, 1.2M weights", wide, torch.randn(256, 100)
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    ids = torch.randint(1000, 2000, (16, 24))
    text = DistilBertForSequenceClassification(DistilBertConfig())
    yield "DistilBERT", text, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def audit(model, batch, precision, on):
    common = {"shifts": {}, "precision": precision, "adapter": xai.Adapter(faster_view=on)}
    audits = [
        xai.AttributionDrift(["saliency"], **common),
        xai.Calibration(**common),
        xai.SoftStability(["saliency"], radii=[4], control=False, max_samples=2, **common),
    ]
    return xai.evaluate(model, [batch], audits, progress=False)


def main():
    parser = subjects.parser(__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    used_by_default, view.pays = view.pays, lambda *_: True
    print("| Model | float32 | bf16 |\n| --- | --- | --- |")
    for name, model, batch in models(args):
        cells, model = [], model.eval().to(args.device)
        for precision in ("32-true", "bf16-mixed"):
            runs = [partial(audit, model, batch, precision, on) for on in (False, True)]
            times = [[measure(run, model).seconds for run in runs] for _ in range(args.repeats)]
            off, on = map(min, zip(*times, strict=True))
            used = used_by_default(model)
            cells.append(f"{off / on:.2f}x" + ("" if used else ", so off"))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
