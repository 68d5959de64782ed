"""Each job twice, with today's tools and with lightning_xai, and a check that the two agree."""

from collections.abc import Callable
from dataclasses import dataclass

import baseline
import numpy as np
import quantus
import torch
import torch.nn.functional as F
from captum import attr
from torch.utils.data import DataLoader, TensorDataset

import lightning_xai as xai
from lightning_xai.audits.base import ExplainerAudit
from lightning_xai.engine.samples import priority

RADII = (1, 2, 4, 8)


@dataclass
class Job:
    theirs: Callable
    ours: Callable  # Takes the precision.
    agreement: (
        Callable  # Takes both results and whether precision was reduced; raises, or says how close they are.
    )


@dataclass
class Counts:
    drift: int
    certified: int
    cheap: int


def within(name, gap, tolerance):
    if not gap <= tolerance:
        raise AssertionError(f"The two sides disagree: {name} differs by {gap:.3g}, above {tolerance:.3g}.")
    return f"{name} within {gap:.2g}"


def error(found, truth):
    return float(((found - truth).flatten(1).norm(dim=1) / truth.flatten(1).norm(dim=1)).mean())


def predicted(case, count):
    return baseline.logits(case.model, case.images[:count]).argmax(1)


def noisy(case):
    return case.normalised(xai.corrupt(case.pixels, "gaussian_noise", 3))


def in_audit_order(case, images, count):
    """A loader whose seeded order is the first images in turn, which is how the baseline takes them."""
    rows = torch.from_numpy(priority(np.arange(count), 0, "clean").argsort().argsort())
    return DataLoader(TensorDataset(images[rows], case.labels[rows]), batch_size=64)


def whole_audit(case, counts):
    shifted = noisy(case)

    def ours(precision):
        clean, twins = (in_audit_order(case, images, counts.cheap) for images in (case.images, shifted))
        common = {"precision": precision}
        audits = [
            xai.AttributionDrift(
                ["saliency", "grad_cam", "integrated_gradients"], max_samples=counts.drift, **common
            ),
            xai.SoftStability(
                ["integrated_gradients"], RADII, control=False, max_samples=counts.certified, **common
            ),
            xai.Calibration(max_samples=counts.cheap, **common),
            xai.SurrogateFidelity(max_samples=counts.cheap, **common),
        ]
        return xai.evaluate(
            case.model, clean, audits, {"noise": xai.Paired(twins)}, case.adapter, progress=False
        ).scalars()

    def agreement(theirs, ours, reduced):
        tolerances = {
            "drift": 0.03,
            "calibration": 0.02,
            "stability": 0.15 if reduced else 0.1,
            "fidelity": 0.1,
        }
        gaps = {a: max(abs(v - ours[k]) for k, v in theirs.items() if k.startswith(a)) for a in tolerances}
        return ", ".join(within(audit, gaps[audit], tolerance) for audit, tolerance in tolerances.items())

    return Job(lambda: baseline.whole_audit(case, shifted, counts, RADII), ours, agreement)


def certificates(case, count):
    images = case.images[:count]
    selected = baseline.top_quarter(xai.explain(case.model, images, "integrated_gradients"), case.patch)
    return Job(
        lambda: baseline.sca(case, images, selected, RADII),
        lambda precision: xai.certify(case.model, images, selected, RADII, precision=precision).rate.numpy(),
        # Each side may be 0.1 off for one image.
        lambda theirs, ours, _: within("mean rate", abs(theirs.mean() - ours.mean()), 0.2 / count**0.5),
    )


def integrated_gradients(case, count, checked, smooth, converged=512):
    images, target = case.images[:count], predicted(case, count)
    truth = baseline.integrated_gradients(case, images[:checked], target[:checked], steps=converged)

    def agreement(theirs, ours, reduced):
        theirs, ours = error(theirs[:checked], truth), error(ours[:checked], truth)
        limit = 0.005 if smooth else 1.15 * theirs
        within("the error against the converged integral", ours, max(0.1, 2 * theirs))
        return f"error {ours:.4f} against Captum's {theirs:.4f}" + (
            " (over the limit)" if ours > limit else ""
        )

    return Job(
        lambda: baseline.integrated_gradients(case, images, target),
        lambda precision: xai.explain(
            case.model, images, "integrated_gradients", target, precision=precision
        ),
        agreement,
    )


class Maps(ExplainerAudit):
    """Keeps the maps of a pass, and measures nothing."""

    def observe(self, probe):
        return {f"_{explainer.name}": probe.attribution(explainer) for explainer in self.active}

    def summarise(self, summary):
        self.maps = [torch.from_numpy(summary.rows["id"][f"_{explainer.name}"]) for explainer in self.active]
        return ()


def saliency_with_grad_cam(case, count):
    images, target = case.images[:count], predicted(case, count)
    loader = in_audit_order(case, case.images, count)

    def ours(precision):
        audit = Maps(["saliency", "grad_cam"], max_samples=count, precision=precision)
        xai.evaluate(case.model, loader, [audit], {}, progress=False)
        return [maps.to(images.device) for maps in audit.maps]

    def agreement(theirs, ours, _):
        shown = theirs[1].flatten(1).amax(1) > 0
        # pytorch-grad-cam scales each map to [0, 1].
        cams = [(cam - cam.amin((2, 3), keepdim=True))[shown] for cam in (ours[1], theirs[1])]
        cams = [cam / cam.amax((2, 3), keepdim=True) for cam in cams]
        return (
            f"{within('saliency', error(ours[0], theirs[0]), 0.1)}, {within('Grad-CAM', error(*cams), 0.02)}"
        )

    return Job(
        lambda: (baseline.saliency(case, images, target), baseline.grad_cam(case, images, target)),
        ours,
        agreement,
    )


def perturbation(case, count, draws):
    images, target = case.images[:count], predicted(case, count)
    side = images.shape[-1] // case.patch
    patches = (
        F.interpolate(torch.arange(side**2.0).view(1, 1, side, side), scale_factor=case.patch)
        .long()
        .to(images.device)
    )

    def theirs():
        return [
            torch.cat(
                [
                    method(case.model).attribute(x[None], target=t, feature_mask=patches, n_samples=draws)
                    for x, t in zip(images, target, strict=True)
                ]
            )
            for method in (attr.Lime, attr.KernelShap)
        ]

    def ours(precision):
        return [
            xai.explain(case.model, images, method(draws), target, precision=precision)
            for method in (xai.Lime, xai.KernelShap)
        ]

    def alike(first, second):
        return np.mean(
            [
                np.corrcoef(a[:, 0].flatten().cpu(), b[:, 0].flatten().cpu())[0, 1]
                for a, b in zip(first, second, strict=True)
            ]
        )

    def agreement(theirs, ours, _):
        # Both are random, so the yardstick is how well two seeds agree.
        again = [
            xai.explain(case.model, images, method(draws), target, seed=1)
            for method in (xai.Lime, xai.KernelShap)
        ]
        across, seeds = alike(theirs, ours), alike(again, ours)
        within("correlation", seeds - across, 0.15)
        return f"correlation {across:.2f}; two seeds give {seeds:.2f}"

    return Job(theirs, ours, agreement)


def curves(case, count, steps=12):
    """Deletion and insertion by patch, for saliency and a random order."""
    images, loader = case.images[:count], in_audit_order(case, case.images, count)
    # Quantus needs a step that divides the pixels of one channel, so its cuts fall within patches.
    metric = quantus.PixelFlipping(
        images[0].numel() // steps, normalise=False, perturb_baseline=0.0, disable_warnings=True
    )

    def theirs():
        whole, target = baseline.logits(case.model, images).softmax(1).max(1)
        salience = F.avg_pool2d(baseline.saliency(case, images, target).sum(1, keepdim=True), case.patch)
        areas = []
        for patches in (salience, torch.rand_like(salience)):
            # Insertion is deletion from the other end, read backwards.
            for order in (patches, patches.max() - patches):
                maps = F.interpolate(order, scale_factor=case.patch).cpu().numpy()
                arrays = images.cpu().numpy(), target.cpu().numpy(), maps
                curve = metric(
                    case.model,
                    *arrays,
                    device=str(images.device),
                    softmax=True,
                    batch_size=baseline.batch_size(images),
                )
                areas.append(np.trapezoid(np.column_stack([whole.cpu(), curve]), dx=1 / steps).mean())
        return areas[:2]

    def ours(precision):
        audit = xai.Faithfulness(["saliency"], steps, saco=False, max_samples=count, precision=precision)
        found = xai.evaluate(case.model, loader, [audit], {}, progress=False).scalars()
        return [found[f"faithfulness/id/saliency/{curve}"] for curve in ("deletion", "insertion")]

    return Job(
        theirs, ours, lambda theirs, ours, _: within("area", np.abs(np.subtract(theirs, ours)).max(), 0.02)
    )
