"""The default audits through each interface and on each kind of input, and how they scale."""

import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import lightning as L
import pandas as pd
import subjects
import torch
from meter import header, measure, row
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_xai as xai

TEXT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
QUIET = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}


class Module(L.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, inputs):
        return self.net(**inputs) if isinstance(inputs, dict) else self.net(inputs)

    def test_step(self, batch):
        """Nothing, so that the Trainer's time is the audits'."""


def audits(count, **common):
    """The defaults in about their default proportions, for `count` samples of the cheap audits."""
    chosen = xai.default_callbacks(**common)
    for audit in chosen:
        audit.adopt(max_samples=max(1, round(audit.default_samples * count / 2000)))
    return chosen


def images(name):
    def make(args, count):
        case = subjects.case(name, args, count)
        return case.model, case.loader(count), {"noise": xai.Corruption("gaussian_noise")}, case.adapter

    return make


def table(args, count):
    values = torch.tensor(pd.read_csv(args.data / "california_housing.csv").to_numpy(), dtype=torch.float32)
    rows, labels = (values[:, :8] - values[:, :8].mean(0)) / values[:, :8].std(0), (values[:, 8] > 2).long()
    model = nn.Sequential(nn.Linear(8, 128), nn.ReLU(), nn.Linear(128, 2)).to(args.device)
    data = DataLoader(TensorDataset(rows[:count], labels[:count]), batch_size=512)
    return model, data, {"scaled": xai.Transform(lambda x: x * 1.5)}, None


def text(args, count):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    names = pd.read_parquet(args.data / "imagenet_sample/sample.parquet", columns=["class_name"]).class_name
    tokenizer = AutoTokenizer.from_pretrained(TEXT_MODEL)

    def loader(sentence):
        sentences = [sentence.format(name) for name in names[:count]]
        return DataLoader(
            sentences, 64, collate_fn=lambda batch: dict(tokenizer(batch, padding=True, return_tensors="pt"))
        )

    model = AutoModelForSequenceClassification.from_pretrained(TEXT_MODEL).to(args.device)
    typos = xai.Paired(loader("a film abuot a {} that I enjoyd"))
    return model, loader("a film about a {} that I enjoyed"), {"typos": typos}, None


# Each input with its small sample count. The large one is ten times that.
INPUTS = {
    "ResNet, 32 px": (images("resnet"), 80),
    "ViT, 32 px": (images("vit"), 80),
    "ResNet-18, 224 px": (images("resnet224"), 32),
    "ViT-S/16, 224 px": (images("vit224"), 8),
    "DistilBERT": (text, 32),
    "Table": (table, 2000),
}


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_process(args, folder):
    header(
        "Input",
        "Samples",
        "Passes",
        "`evaluate`, over the model's own time",
        "Callback over `evaluate`",
        "Time per pass, over the small run's",
    )
    for name in args.inputs:
        make, small = INPUTS[name]
        paces = []
        for count in (small, 10 * small):
            model, data, shifts, adapter = make(args, count)

            def evaluate(count=count, model=model, data=data, shifts=shifts, adapter=adapter):
                return xai.evaluate(model, data, audits(count), shifts, adapter, progress=False)

            if not paces:
                evaluate(4)
            direct = measure(evaluate, model, split=True)
            paces.append(direct.seconds / direct.passes)
            callback = ""
            if count == small:
                callbacks = audits(count, shifts=shifts, adapter=adapter, report_dir=folder)
                trainer = L.Trainer(accelerator=args.device, devices=1, callbacks=callbacks, **QUIET)
                whole = seconds(lambda t=trainer, m=model, d=data: t.test(Module(m), d, verbose=False))
                passes = callbacks[0].report.about["seconds"]
                callback = f"{passes / direct.seconds:.2f}, or {whole / direct.seconds:.2f} with the page"
            row(
                name,
                f"{count:,}",
                f"{direct.passes:,}",
                f"{direct.seconds / direct.inside:.2f}",
                callback,
                f"{paces[-1] / paces[0]:.2f}",
            )


def from_the_shell(args, folder):
    def run(count, *options):
        name = f"run-{time.time_ns()}"
        line = [
            sys.executable,
            "-m",
            "lightning_xai",
            "test",
            "--config=resnet18_cifar10",
            f"--data.root={args.data}",
        ]
        line += [f"--model.weights={args.weights / 'resnet18_cifar10.safetensors'}", f"--run_name={name}"]
        line += [f"--trainer.default_root_dir={folder}", f"--trainer.accelerator={args.device}"]
        line += ["--trainer.limit_test_batches=1", "--trainer.callbacks=[AttributionDrift, Calibration]"]
        whole = seconds(
            lambda: subprocess.run(
                [*line, f"--audit.max_samples={count}", *options], check=True, capture_output=True
            )
        )
        return whole, xai.Report.load(Path(folder, name)).about["seconds"]

    header(
        "Command line: drift and calibration on six splits",
        "Whole command over its audit",
        "Audit over one rank's",
    )
    for count in (20, 200):
        whole, audit = run(count)
        row(f"{count} samples", f"{whole / audit:.2f}", "")
    if args.device == "cpu":
        whole, ranks = run(200, "--trainer.devices=2", "--trainer.strategy=ddp")
        row("200 samples, 2 ranks sharing the same cores", f"{whole / ranks:.2f}", f"{ranks / audit:.2f}")


def main():
    parser = subjects.parser(__doc__)
    parser.add_argument("--inputs", nargs="*", choices=INPUTS, default=list(INPUTS))
    parser.add_argument("--no-shell", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        in_process(args, folder)
        if not args.no_shell:
            from_the_shell(args, folder)


if __name__ == "__main__":
    main()
