"""Train ResNet-18 and the compact ViT through the command line, then test and compare them.

Run it again after an interruption: it resumes each run where it stopped.
"""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import study_answers

CONFIGS = {"resnet": "resnet18_cifar10", "vit": "vit_compact_cifar10"}


def audit(name, **settings):
    return {"class_path": f"lightning_xai.{name}", "init_args": settings}


def test_audits(model, scale):
    explainers = ["saliency", "integrated_gradients", "grad_cam"] + ["attention_rollout"] * (model == "vit")

    def count(full):
        return max(4, round(full * scale))

    return [
        audit("AttributionDrift", explainers=explainers, max_samples=count(800)),
        audit("Calibration", bins=10, max_samples=count(10_000)),
        audit("SoftStability", explainers=explainers, max_samples=count(48)),
        audit("SurrogateFidelity", max_samples=count(2000)),
        audit("Faithfulness", explainers=explainers, max_samples=count(256)),
        audit("SanityChecks", explainers=explainers),
    ]


def run(args, model, seed):
    name = f"{model}-{seed}"
    checkpoint = args.out / name / "checkpoints/last.ckpt"

    def command(verb, config, run_name, *options):
        common = [
            f"--data.root={args.data}",
            f"--trainer.default_root_dir={args.out}",
            f"--seed_everything={seed}",
        ]
        common += [f"--data.num_workers={args.workers}", "--trainer.enable_progress_bar=false"]
        line = [sys.executable, "-m", "lightning_xai", verb, f"--config={config}", f"--run_name={run_name}"]
        log = args.out / f"{run_name}.log"
        with log.open("a") as output:
            if subprocess.run([*line, *common, *options], stdout=output, stderr=output).returncode:
                raise SystemExit(f"{verb} of {run_name} failed. See {log}.")

    def tested(run_name):
        return (args.out / run_name / "xai/test/report.html").exists()

    if not tested(name):
        schedule = [
            f"--trainer.max_epochs={args.epochs}",
            f"--audit.every_n_epochs={max(1, args.epochs // 3)}",
        ]
        command("fit", CONFIGS[model], name, "--ckpt_path=last", *schedule, *args.fit_options)
        audits = json.dumps(test_audits(model, args.scale))
        command(
            "test",
            CONFIGS[model],
            name,
            "--ckpt_path=last",
            f"--trainer.callbacks={audits}",
            "--audit.precision=32-true",
        )
    if not tested(f"{name}-ladder"):
        options = [f"--ckpt_path={checkpoint}", f"--audit.max_samples={max(4, round(512 * args.scale))}"]
        command("test", "cifar10_ladder", f"{name}-ladder", *options, "--audit.precision=32-true")
    print(f"{name} is done.", file=sys.stderr)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="data", help="the CIFAR-10 datamodule's root")
    parser.add_argument("--out", type=Path, default="runs/study")
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="scales the number of audited samples")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--workers", type=int, default=0, help="loader processes for each run")
    parser.add_argument("fit_options", nargs="*", help="after `--`, further options for `fit`")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    runs = [(model, seed) for seed in range(args.seeds) for model in CONFIGS]
    with ThreadPoolExecutor(args.jobs) as pool:
        list(pool.map(lambda job: run(args, *job), runs))
    folders = [str(args.out / f"{model}-{seed}") for model, seed in runs]
    compare = [
        sys.executable,
        "-m",
        "lightning_xai",
        "report",
        *folders,
        "--out",
        str(args.out / "comparison"),
    ]
    subprocess.run(compare, check=True, stdout=subprocess.DEVNULL)
    study_answers.tell(args.out, list(CONFIGS), args.seeds)


if __name__ == "__main__":
    main()
