"""Are LIME and KernelSHAP more stable than Integrated Gradients, and that than random, as Jin et al. found?

python benchmarks/ranking.py --data DATA --device cuda --images 200
"""

import argparse
import io
import time
from itertools import combinations
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import lightning_xai as xai
from lightning_xai.metrics import intervals

RADII = (1, 10, 20)
METHODS = {"lime": "LIME", "kernel_shap": "KernelSHAP", "integrated_gradients": "IG", "random": "Random"}


def arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="holds imagenet_sample/sample.parquet")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--precision", help="by default bf16-mixed on CUDA, else 32-true")
    parser.add_argument("--model", default="vit_small_patch16_224.augreg_in21k_ft_in1k", help="a timm name")
    parser.add_argument("--weights", type=Path, help="a safetensors file, in place of the download")
    parser.add_argument(
        "--samples", type=int, help="LIME's and KernelSHAP's budget; by default 4 for each patch"
    )
    parser.add_argument("--chunk-size", type=int, help="by default 256 on CUDA")
    return parser.parse_args()


def photographs(folder, count, model):
    table = pq.read_table(folder / "imagenet_sample" / "sample.parquet")
    rows = table.take(np.random.default_rng(0).permutation(len(table))[:count]).to_pylist()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = [transform(Image.open(io.BytesIO(row["image"]["bytes"])).convert("RGB")) for row in rows]
    return DataLoader(TensorDataset(torch.stack(images), torch.tensor([row["label"] for row in rows])))


def cell(values, low, form):
    mean = intervals.mean(values.to_numpy(), low, 1)
    if mean is None:
        return "no valid sample"
    return f"{mean.value:{form}}" + ("" if mean.low is None else f" [{mean.low:{form}}, {mean.high:{form}}]")


def print_table(title, rows, low, form):
    """`rows` maps a label to its per-image scores."""
    columns = {f"Radius {radius}": f"rate_r{radius}" for radius in RADII} | {"Sufficiency": "sufficiency"}
    print(f"\n| {title} | n | {' | '.join(columns)} |\n{'| --- ' * (len(columns) + 2)}|")
    for label, scores in rows.items():
        cells = " | ".join(cell(scores[column], low, form) for column in columns.values())
        print(f"| {label} | {scores['sufficiency'].count()} | {cells} |")


def main():
    args = arguments()
    cuda = args.device.type == "cuda"
    overlay = args.weights and {"file": str(args.weights)}
    model = (
        timm.create_model(args.model, pretrained=True, pretrained_cfg_overlay=overlay).to(args.device).eval()
    )
    loader = photographs(args.data, args.images, model)
    audit = xai.SoftStability(
        [xai.Lime(args.samples), xai.KernelShap(args.samples), xai.IntegratedGradients()],
        RADII,
        max_samples=args.images,
        precision=args.precision or ("bf16-mixed" if cuda else "32-true"),
        chunk_size=args.chunk_size or (256 if cuda else None),
    )
    start = time.perf_counter()
    samples = xai.evaluate(model, loader, [audit], shifts={}, progress=False).samples
    hardware = torch.cuda.get_device_name(args.device) if cuda else args.device.type
    print(
        f"`{args.model}`, {len(loader.dataset)} images, {audit.precision}, "
        f"epsilon = delta = {audit.epsilon}, "
        f"{args.samples or '4 per patch'} masks for LIME and KernelSHAP; "
        f"{time.perf_counter() - start:.0f} s on {hardware}. Brackets are 95% intervals over images."
    )
    scores = samples.pivot(index="index", columns=["explainer", "stat"], values="value")
    print_table("Mean", {label: scores[name] for name, label in METHODS.items()}, 0, ".3f")
    pairs = {f"{METHODS[a]} - {METHODS[b]}": scores[a] - scores[b] for a, b in combinations(METHODS, 2)}
    print_table("Paired difference", pairs, -1, "+.3f")


if __name__ == "__main__":
    main()
