"""The command line. Nothing heavy is imported until a command needs it, so that help is instant."""

import sys
import traceback
from pathlib import Path

from lightning_xai.cli.shipped import describe_configs, resolve_configs

COMMANDS = ("demo", "fit", "validate", "test", "report")
HELP = """\
usage: lightning-xai COMMAND [options]

Do your model's explanations survive distribution shift?

commands:
  demo      Train a small model on built-in digits and audit it. Needs no download or account.
  fit       Train a model, and audit it as it validates.
  validate  Audit a model on the validation data.
  test      Audit a model on the test data.
  report    Compare saved runs, or publish them as a W&B Report.

configs, for --config NAME (or give your own YAML file):
{configs}

examples:
  lightning-xai fit  --config resnet18_cifar10 --trainer.max_epochs 10
  lightning-xai test --config resnet18_cifar10 --ckpt_path runs/RUN/checkpoints/last.ckpt
  lightning-xai fit  --config image_folders --data.root photos --data.shifted.night night_photos
  lightning-xai fit  --config resnet18_cifar10 --print_config > mine.yaml

common options:
  --audit.max_samples N           Samples that each audit takes from each split.
  --trainer.default_root_dir DIR  Where each run gets its folder (default: runs).
  --run_name NAME                 The name of that folder.

`lightning-xai COMMAND --help` lists all options.
"""


def main(argv: list[str] | None = None) -> None:
    """Run `lightning-xai` with these arguments, by default the process's own."""
    command, *options = (sys.argv[1:] if argv is None else argv) or ["--help"]
    try:
        _dispatch(command, options)
    except (ValueError, FileNotFoundError) as error:
        if refusal := _refusal(error):
            sys.exit(f"error: {refusal}")
        raise


def _refusal(error: BaseException | None) -> BaseException | None:
    """An error that we raised on purpose, even inside the parser's. Any other keeps its traceback."""
    if error is None or error.__traceback__ is None:
        return None
    origin = traceback.extract_tb(error.__traceback__)[-1]
    ours = Path(origin.filename).is_relative_to(Path(__file__).parents[1])
    return error if ours and (origin.line or "").startswith("raise ") else _refusal(error.__cause__)


def _dispatch(command: str, options: list[str]) -> None:
    if command in ("-h", "--help"):
        print(HELP.format(configs=describe_configs()), end="")
    elif command == "--version":
        from importlib.metadata import version

        print(version("lightning-xai"))
    elif command == "report":
        from lightning_xai.cli import report

        report.main(options)
    elif command == "demo":
        _dispatch("fit", ["--config", "demo", *options])
    elif command in COMMANDS:
        options, name = resolve_configs(options)
        from lightning_xai.cli.runner import Runner

        Runner([command, *options], name)
    else:
        raise ValueError(f"{command!r} is not a command. Choose from {', '.join(COMMANDS)}, or see --help.")
