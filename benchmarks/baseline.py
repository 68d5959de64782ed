"""The same audit assembled from today's tools, each used as a careful user would: batched, under no_grad."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from captum import attr
from pytorch_grad_cam import GradCAM
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from scipy.stats import pearsonr, spearmanr
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score
from sklearn.model_selection import KFold
from torchmetrics.functional.classification import multiclass_calibration_error

SCA_DRAWS = math.ceil(math.log(2 / 0.1) / (2 * 0.1**2))


def batch_size(images):
    """The quickest of the powers of two that were tried."""
    if images.is_cuda:
        return 512 if images.shape[-1] == 32 else 64
    return 64 if images.shape[-1] == 32 else 8


@torch.no_grad()
def logits(model, images):
    return torch.cat([model(batch) for batch in images.split(batch_size(images))])


def _batched(explain, images, target):
    size = batch_size(images)
    return torch.cat(
        [explain(x, t).detach() for x, t in zip(images.split(size), target.split(size), strict=True)]
    )


def saliency(case, images, target):
    return _batched(
        lambda x, t: attr.Saliency(case.model).attribute(x.clone().requires_grad_(), t), images, target
    )


def integrated_gradients(case, images, target, steps=50):
    method = attr.IntegratedGradients(case.model)
    size = batch_size(images)
    return _batched(
        lambda x, t: method.attribute(x, target=t, n_steps=steps, internal_batch_size=size), images, target
    )


def grad_cam(case, images, target):
    side = images.shape[-1] // case.patch

    def as_grid(output):
        return output if output.ndim == 4 else output[:, 1:].transpose(1, 2).unflatten(2, (side, side))

    with GradCAM(case.model, [case.layer], reshape_transform=as_grid) as method:
        maps = _batched(
            lambda x, t: torch.from_numpy(method(x, [ClassifierOutputTarget(c) for c in t.tolist()])),
            images,
            target,
        )
    case.model.zero_grad()
    return maps[:, None].to(images.device)


def drift(clean, shifted):
    """Mean IoU of the top fifth, Pearson and Spearman."""
    scores = []
    for a, b in zip(*(maps.abs().sum(1).flatten(1).cpu().numpy() for maps in (clean, shifted)), strict=True):
        if np.ptp(a) and np.ptp(b):
            top_a, top_b = a > np.quantile(a, 0.8), b > np.quantile(b, 0.8)
            scores.append(
                [(top_a & top_b).sum() / (top_a | top_b).sum(), pearsonr(a, b)[0], spearmanr(a, b)[0]]
            )
    return np.mean(scores, 0)


def top_quarter(attribution, patch):
    pooled = F.avg_pool2d(attribution.sum(1, keepdim=True), patch)[:, 0]
    flat = pooled.flatten(1)
    chosen = flat.topk(flat.shape[1] // 4).indices
    return torch.zeros_like(flat, dtype=torch.bool).scatter_(1, chosen, True).view_as(pooled)


def sca(case, images, selected, radii):
    """The published algorithm at epsilon = delta = 0.1: 150 draws for each image and radius."""
    rng, rates = np.random.default_rng(0), np.zeros((len(images), len(radii)))

    def predict(image, keep):
        pixels = F.interpolate(keep.view(-1, 1, *selected.shape[1:]).float(), scale_factor=case.patch)
        return logits(case.model, image * pixels).argmax(1)

    for i, (image, chosen) in enumerate(zip(images, selected.flatten(1).cpu().numpy(), strict=True)):
        free, own = np.flatnonzero(~chosen), predict(image, torch.from_numpy(chosen).to(image.device))
        for j, radius in enumerate(radii):
            weights = np.array([math.comb(len(free), size) for size in range(radius + 1)], dtype=float)
            keep = np.tile(chosen, (SCA_DRAWS, 1))
            for mask, size in zip(
                keep, rng.choice(radius + 1, SCA_DRAWS, p=weights / weights.sum()), strict=True
            ):
                mask[rng.choice(free, size, replace=False)] = True
            rates[i, j] = (predict(image, torch.from_numpy(keep).to(image.device)) == own).float().mean()
    return rates


def ece(outputs, labels):
    return float(multiclass_calibration_error(outputs.softmax(1), labels, outputs.shape[1], n_bins=15))


def linearity(splits, outputs):
    """Five-fold cross-fitted ridge, fitted on the first split, at the better of two poolings."""
    truths = [(o - o.mean(1, keepdim=True)).cpu().numpy() for o in outputs]
    found = []
    for side in (32, 8):
        designs = [F.adaptive_avg_pool2d(images, side).flatten(1).cpu().numpy() for images in splits]
        guesses = [np.zeros_like(truth) for truth in truths]
        for fit, held in KFold(5).split(designs[0]):
            ridge = RidgeCV(np.logspace(0, 6, 13)).fit(designs[0][fit], truths[0][fit])
            for guess, design in zip(guesses, designs, strict=True):
                guess[held] = ridge.predict(design[held])
        found.append(
            [r2_score(t, g, multioutput="variance_weighted") for t, g in zip(truths, guesses, strict=True)]
        )
    return max(found)


def whole_audit(case, shifted, counts, radii):
    """What `jobs.whole_audit` asks of lightning_xai, under the same keys."""
    splits = {"id": case.images[: counts.cheap], "noise": shifted[: counts.cheap]}
    outputs = {name: logits(case.model, images) for name, images in splits.items()}
    target, found = outputs["id"].argmax(1)[: counts.drift], {}
    explainers = {"saliency": saliency, "grad_cam": grad_cam, "integrated_gradients": integrated_gradients}
    for name, explain in explainers.items():
        maps = {split: explain(case, images[: counts.drift], target) for split, images in splits.items()}
        for stat, value in zip(("iou", "pearson", "spearman"), drift(*maps.values()), strict=True):
            found[f"drift/noise/{name}/{stat}"] = value
    for split, images in splits.items():
        images, own = images[: counts.certified], outputs[split].argmax(1)[: counts.certified]
        # Certificates explain each sample's own class, so only twins that flipped need another map.
        attribution, flipped = maps[split][: counts.certified].clone(), own != target[: counts.certified]
        if flipped.any():
            attribution[flipped] = integrated_gradients(case, images[flipped], own[flipped]).to(attribution)
        rates = sca(case, images, top_quarter(attribution, case.patch), radii).mean(0)
        found |= {
            f"stability/{split}/integrated_gradients/rate_r{r}": rate
            for r, rate in zip(radii, rates, strict=True)
        }
        found[f"calibration/{split}/ece"] = ece(outputs[split], case.labels[: counts.cheap])
    for split, score in zip(splits, linearity(list(splits.values()), list(outputs.values())), strict=True):
        found[f"fidelity/{split}/linearity"] = score
    return found
