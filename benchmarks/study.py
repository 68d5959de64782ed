"""Train ResNet-18 and the compact ViT through the command line, then test and compare them.

Run it again after an interruption: it resumes each run from its last whole epoch.
"""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import study_answers

CLI = [sys.executable, "-m", "lightning_xai"]
CONFIGS = {"resnet": "resnet18_cifar10", "vit": "vit_compact_cifar10"}
CHECKPOINT = {
    "class_path": "ModelCheckpoint",
    "init_args": {"filename": "last", "enable_version_counter": False},
}


def callback(name, **settings):
    return {"class_path": f"lightning_xai.{name}", "init_args": settings}


def scaled(count, args):
    return max(4, round(count * args.scale))


def fit_options(args, epochs):
    callbacks = [callback("AttributionDrift"), callback("Calibration"), callback("ReloadCheck"), CHECKPOINT]
    return {
        "trainer.max_epochs": epochs,
        "trainer.callbacks": json.dumps(callbacks),
        "audit.every_n_epochs": max(1, epochs // 3),
        "audit.max_samples": scaled(256, args),
    }


def test_options(args, model):
    explainers = ["saliency", "integrated_gradients", "grad_cam"] + ["attention_rollout"] * (model == "vit")
    callbacks = [
        callback("AttributionDrift", explainers=explainers, max_samples=scaled(800, args)),
        callback("Calibration", bins=10, max_samples=scaled(10_000, args)),
        callback("Faithfulness", explainers=explainers, saco=False, max_samples=scaled(400, args)),
        callback("SoftStability", explainers=explainers, radii=[4], max_samples=scaled(120, args)),
        callback("EarlyWarning", max_samples=scaled(6000, args)),
        callback("SanityChecks", explainers=explainers),
    ]
    return {"trainer.callbacks": json.dumps(callbacks)}


def run(args, model, epochs, seed):
    name = f"{model}-{seed}"
    common = {
        "data.root": args.data,
        "data.num_workers": args.workers,
        "trainer.default_root_dir": args.out,
        "trainer.enable_progress_bar": "false",
        "seed_everything": seed,
    }
    # Each seed audits images of its own, so that intervals over seeds cover the choice of images too.
    testing = {
        "ckpt_path": args.out / name / "checkpoints/last.ckpt",
        "audit.seed": seed,
        "audit.precision": "32-true",
    }

    def command(verb, config, run_name, options):
        settings = {"config": config, "run_name": run_name, **common, **options}
        line = [*CLI, verb, *(f"--{key}={value}" for key, value in settings.items())]
        log = args.out / f"{run_name}.log"
        with log.open("a") as output:
            if subprocess.run(line, stdout=output, stderr=output).returncode:
                raise SystemExit(f"{verb} of {run_name} did not finish. See {log}.")

    def tested(run_name):
        return any((args.out / run_name).glob("xai/test*/report.html"))

    if not tested(name):
        command("fit", CONFIGS[model], name, {"ckpt_path": "last", **fit_options(args, epochs)})
        command("test", CONFIGS[model], name, testing | test_options(args, model))
    if not tested(f"{name}-ladder"):
        ladder = {"audit.max_samples": scaled(512, args)}
        command("test", "cifar10_ladder", f"{name}-ladder", testing | ladder)
    print(f"{name} is done.", file=sys.stderr)


def claim(out, settings):
    """Runs that another schedule left in the folder must not pass for this one's."""
    record = out / "study.json"
    if record.exists() and (earlier := json.loads(record.read_text())) != settings:
        raise SystemExit(f"{out} holds a study with {earlier}. Give those settings, or another --out.")
    out.mkdir(parents=True, exist_ok=True)
    record.write_text(json.dumps(settings))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    each = {"type": int, "nargs": 2, "metavar": ("RESNET", "VIT")}
    parser.add_argument("--data", type=Path, default="data", help="the CIFAR-10 datamodule's root")
    parser.add_argument("--out", type=Path, default="runs/study")
    parser.add_argument("--epochs", default=[200, 200], **each)
    parser.add_argument("--seeds", default=[3, 3], help="can be raised later", **each)
    parser.add_argument("--scale", type=float, default=1, help="scales the number of audited samples")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--workers", type=int, default=0, help="loader processes for each run")
    args = parser.parse_args()
    claim(args.out, {"data": str(args.data.resolve()), "epochs": args.epochs, "scale": args.scale})
    seeds = dict(zip(CONFIGS, args.seeds, strict=True))
    runs = [
        (model, epochs, seed)
        for seed in range(max(args.seeds))
        for model, epochs in zip(CONFIGS, args.epochs, strict=True)
        if seed < seeds[model]
    ]
    with ThreadPoolExecutor(args.jobs) as pool:
        list(pool.map(lambda job: run(args, *job), runs))
    folders = {model: [args.out / f"{model}-{seed}" for seed in range(seeds[model])] for model in CONFIGS}
    compare = [*CLI, "report", *folders["resnet"], *folders["vit"], "--out", args.out / "comparison"]
    subprocess.run(compare, check=True, stdout=subprocess.DEVNULL)
    study_answers.tell(folders)


if __name__ == "__main__":
    main()
