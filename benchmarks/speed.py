"""lightning_xai against Captum, the published SCA, torchmetrics, scikit-learn, Quantus and pytorch-grad-cam.

Both sides run in this process on the same weights and images. The other side always runs in float32.
"""

import warnings

import baseline
import jobs
import subjects
import torch
from meter import best, header, measure, row

import lightning_xai as xai

PRECISIONS = ("32-true", "bf16-mixed")


def compare(name, case, job):
    theirs = best(job.theirs, case.model)
    ours = [best(lambda precision=precision: job.ours(precision), case.model) for precision in PRECISIONS]
    notes = [job.agreement(theirs.result, reading.result, reduced) for reduced, reading in enumerate(ours)]
    row(
        name,
        *(f"{theirs.seconds / reading.seconds:.1f}x" for reading in ours),
        f"{theirs.passes:,} / {ours[0].passes:,}",
        " / ".join(f"{reading.megabytes:,.0f}" for reading in (theirs, *ours)),
        *notes,
    )


def table(args):
    """Each row's name, model and job."""
    k = args.scale
    counts = jobs.Counts(16 * k, 8 * k, min(500 * k, 2000))
    yield "whole", "Whole audit, ResNet", "resnet", lambda case: jobs.whole_audit(case, counts)
    yield "whole", "Whole audit, ViT", "vit", lambda case: jobs.whole_audit(case, counts)
    yield "certificates", "Certificates, ResNet", "resnet", lambda case: jobs.certificates(case, 16 * k)
    yield "certificates", "Certificates, ViT", "vit", lambda case: jobs.certificates(case, 16 * k)
    yield "ig", "IG, ResNet", "resnet", lambda case: jobs.integrated_gradients(case, 16 * k, 4 * k, False)
    yield "ig", "IG, ViT", "vit", lambda case: jobs.integrated_gradients(case, 32 * k, 8 * k, True)
    yield (
        "maps",
        "Saliency with Grad-CAM, ResNet",
        "resnet",
        lambda case: jobs.saliency_with_grad_cam(case, 256 * k),
    )
    yield "lime", "LIME and KernelSHAP, ResNet", "resnet", lambda case: jobs.perturbation(case, 2 * k, 256)
    yield "curves", "Deletion and insertion, ResNet", "resnet", lambda case: jobs.curves(case, 32 * k)
    for model, label in (("resnet224", "ResNet-18"), ("vit224", "ViT-S/16")):
        yield "224", f"Certificates, {label} at 224 px", model, lambda case: jobs.certificates(case, k)
        yield (
            "224",
            f"IG, {label} at 224 px",
            model,
            lambda case: jobs.integrated_gradients(case, k, 1, False, 128),
        )


def memory(case, batch):
    header("Peak memory of IG on the ResNet", "MB")
    method, images = baseline.attr.IntegratedGradients(case.model), case.images
    row(
        f"Captum's default, batch {batch}",
        f"{measure(lambda: method.attribute(images[:batch], target=0), case.model).megabytes:,.0f}",
    )
    for count, steps in ((4, None), (batch, None), (4, 256)):
        ours = measure(
            lambda n=count, s=steps: xai.explain(case.model, images[:n], xai.IntegratedGradients(s)),
            case.model,
        )
        row(f"lightning_xai, batch {count}, {steps or 'default'} steps", f"{ours.megabytes:,.0f}")


def overhead(case, scale):
    header("Whole audit on the ResNet", "Time outside the model's passes")
    job = jobs.whole_audit(case, jobs.Counts(16 * scale, 8 * scale, min(500 * scale, 2000)))
    for precision in PRECISIONS:
        reading = measure(lambda precision=precision: job.ours(precision), case.model, split=True)
        row(precision, f"{1 - reading.inside / reading.seconds:.1%}")


def corrupting(args):
    import corruptions

    header("The 15 corruptions", "Speed-up")
    for name, count in (("resnet", 128), ("resnet224", 16)):
        case = subjects.case(name, args, count)
        pair = corruptions.pair(case.pixels)
        theirs, ours = (best(work, case.model).seconds for work in pair if work())
        row(f"{count} images at {case.pixels.shape[-1]} px", f"{theirs / ours:.1f}x")


def main():
    parser = subjects.parser(__doc__)
    groups = [
        "whole",
        "certificates",
        "ig",
        "maps",
        "lime",
        "curves",
        "224",
        "overhead",
        "memory",
        "corruptions",
    ]
    parser.add_argument("--only", nargs="+", choices=groups, default=groups)
    parser.add_argument("--scale", type=int, default=1, help="multiplies the number of images")
    parser.add_argument("--memory-batch", type=int, default=64, help="at 64, Captum needs about 20 GB")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    cases = {}

    def case(name):
        if name not in cases:
            cases[name] = subjects.case(name, args, 16 if "224" in name else max(2000, 256 * args.scale))
            # The first passes of a process choose kernels and load libraries.
            for precision in PRECISIONS:
                xai.explain(
                    cases[name].model, cases[name].images[:2], xai.IntegratedGradients(4), precision=precision
                )
        return cases[name]

    header(
        "Job",
        "float32",
        "bf16",
        "Passes, theirs / ours",
        "MB, theirs / float32 / bf16",
        "Agreement, float32",
        "bf16",
    )
    for group, name, model, make in table(args):
        if group in args.only:
            compare(name, case(model), make(case(model)))
    if "overhead" in args.only:
        overhead(case("resnet"), args.scale)
    if "memory" in args.only:
        memory(case("resnet"), args.memory_batch)
    if "corruptions" in args.only:
        corrupting(args)


if __name__ == "__main__":
    main()
