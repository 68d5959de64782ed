"""The default callbacks' share of a CIFAR-10 ResNet-18 epoch, on clean data and three shifts."""

import tempfile

import lightning as L
import subjects
from lightning.pytorch.callbacks import Timer
from meter import header, row

import lightning_xai as xai


def main():
    parser = subjects.parser(__doc__)
    parser.add_argument("--precision", default="bf16-mixed")
    parser.add_argument(
        "--batches", type=int, help="time this many training batches and scale them to an epoch"
    )
    args = parser.parse_args()
    data = xai.CIFAR10DataModule(args.data, download=False, corruptions=["gaussian_noise_3"])
    model, timer = xai.ResNet18(weights=args.weights / "resnet18_cifar10.safetensors", lr=1e-5), Timer()
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "accelerator": args.device,
            "devices": 1,
            "precision": args.precision,
            "default_root_dir": folder,
        }
        options |= {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        plain = L.Trainer(
            max_epochs=1,
            limit_train_batches=args.batches,
            num_sanity_val_steps=0,
            callbacks=[timer],
            **options,
        )
        plain.fit(model, data)
        audits = xai.default_callbacks()
        L.Trainer(callbacks=audits, limit_val_batches=1, **options).validate(model, data, verbose=False)
    validation = timer.time_elapsed("validate")
    scale = len(data.train_dataloader()) / plain.num_training_batches
    epoch = (timer.time_elapsed("train") - validation) * scale + validation
    audit = audits[0].report.about["seconds"]
    header("Precision", "The audits' share of an epoch with them")
    row(args.precision, f"{audit / (epoch + audit):.1%}")


if __name__ == "__main__":
    main()
