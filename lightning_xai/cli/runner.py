"""`fit`, `validate` and `test`: LightningCLI with a folder for each run and settings shared by audits."""

import os
import shlex
import shutil
import signal
import time
import warnings
from pathlib import Path
from typing import Any

import torch
import wandb
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_only, rank_zero_warn
from lightning.pytorch.utilities.exceptions import SIGTERMException

import lightning_xai
from lightning_xai.cli.run_folder import CHECKPOINTS, SEED, SaveConfig, SaveSeed
from lightning_xai.core.private import cpu_has_bf16, subcommand_parser
from lightning_xai.engine.settings import Settings
from lightning_xai.reporting.folders import claim_folder
from lightning_xai.reporting.report import Report
from lightning_xai.trainer.callback import Audit

LOGGER = {"class_path": "lightning.pytorch.loggers.WandbLogger"}


class Runner(LightningCLI):
    """Runs one command. `name` starts the name of the run's folder."""

    def __init__(self, args: list[str], name: str) -> None:
        self.name = name
        self._claimed: Path | None = None
        _import_named_classes(args)
        warnings.filterwarnings("ignore", message="Precision .* is not supported by the model summary")
        # Lightning's own use of a deprecated torch class, which no user can act on.
        warnings.filterwarnings("ignore", message=r".*isinstance\(treespec, LeafSpec\)")
        usage = {
            command: {"usage": f"lightning-xai {command} --config NAME [options]"}
            for command in self.subcommands()
        }
        try:
            super().__init__(
                args=args,
                save_config_callback=None,
                trainer_defaults={"default_root_dir": "runs", "logger": LOGGER},
                parser_kwargs={"prog": "lightning-xai", **usage},
                auto_configure_optimizers=False,
            )
        except BaseException as error:
            self._release_folder()
            if isinstance(error, SIGTERMException):
                # Lightning would exit with 0, and `fit && test` would go on with a half-trained model.
                raise SystemExit(128 + signal.SIGTERM) from error
            raise

    def _release_folder(self) -> None:
        """A run that failed before it made anything leaves its name free for the next try."""
        trained = hasattr(self, "trainer") and self.trainer.global_step > 0
        if not self._claimed or trained:
            return
        if {path.name for path in self._claimed.iterdir()} <= {"config.yaml", "wandb"}:
            wandb.finish(exit_code=1)
            shutil.rmtree(self._claimed)

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {name: skip for name, skip in LightningCLI.subcommands().items() if name != "predict"}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(Settings, "audit", skip={"shifts", "data", "name", "report_dir"})
        parser.add_argument("--run_name", type=str | None, help="The run's folder in the root folder.")
        for flag, text in {
            "--mixed_precision": "Use bf16-mixed where the hardware has it, unless trainer.precision is set.",
            "--test_after_fit": "End `fit` by testing the best checkpoint, or else the last.",
        }.items():
            parser.add_argument(flag, type=bool, default=False, help=text)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        for command in ("validate", "test"):
            # Lightning would list hundreds of keys above the summary.
            subcommand_parser(self, command).set_defaults(verbose=False)
        self.config = parser.parse_args(args)
        own = self.config[self.config.subcommand]
        self._asked = own.model.get("init_args", {}).clone() if "init_args" in own.model else {}
        if own.run_name and (Path(own.run_name).name != own.run_name or own.run_name == ".."):
            raise ValueError(
                f"--run_name {own.run_name!r} is a path. Use --trainer.default_root_dir for that."
            )
        name = own.run_name or f"{self.name}-{time.strftime('%Y%m%d-%H%M%S')}"
        self.folder = Path(own.trainer.default_root_dir or ".").expanduser() / name
        self._continues = bool(own.run_name and own.ckpt_path)
        if own.ckpt_path:
            own.ckpt_path = self._checkpoint(str(own.ckpt_path))
            if self.config.subcommand != "fit" and Path(own.ckpt_path).is_file():
                saved = torch.load(own.ckpt_path, map_location="cpu", weights_only=True)
                own.seed_everything = saved.get(SEED, own.seed_everything)

    def _checkpoint(self, path: str) -> str | None:
        if path in ("last", "best"):
            if not self._continues:
                raise ValueError(
                    f"--ckpt_path {path} needs the --run_name of the run. Or give the file's path."
                )
            file = self.folder / CHECKPOINTS / f"{path}.ckpt"
            if self.config.subcommand == "fit" and not any(file.parent.glob("*.ckpt")):
                return None  # So that one command both starts and resumes a run.
            path = str(file)
        if "://" not in path and not Path(path).is_file():
            raise FileNotFoundError(f"No checkpoint at {Path(path).absolute()}. Give a .ckpt file's path.")
        if path.endswith(".safetensors"):
            raise ValueError(f"{path} holds weights, not a checkpoint. Give it as --model.weights.")
        return path

    def before_instantiate_classes(self) -> None:
        own = self.config[self.subcommand]
        for key, used in own.model.get("init_args", {}).items():
            asked = self._asked.get(key)
            if asked not in (None, used) and key != "pretrained":
                rank_zero_warn(f"The checkpoint's model.{key}={used!r} is used, not {asked!r}.")
        if own.mixed_precision and own.trainer.precision is None and has_bf16(own.trainer.accelerator):
            own.trainer.precision = "bf16-mixed"

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        own, built = self.config[self.subcommand], self.config_init[self.subcommand]
        config = subcommand_parser(self, self.subcommand).dump(own, skip_none=False)
        # Only the first rank writes, and Lightning sends its checkpoint folder to the others.
        if not self._continues and rank_zero_only.rank == 0:  # type: ignore[attr-defined]
            self.folder = self._claimed = claim_folder(self.folder)
        logger = own.trainer.logger
        if logger is True or getattr(logger, "class_path", "").endswith(".WandbLogger"):
            kwargs["logger"] = self._wandb_logger({} if logger is True else logger.init_args.as_dict())
        trainer: Any = super().instantiate_trainer(**kwargs, default_root_dir=self.folder)
        trainer.callbacks[:0] = [SaveConfig(config, self.folder), SaveSeed()]
        for saver in trainer.checkpoint_callbacks:
            saver.dirpath = saver.dirpath or os.path.realpath(self.folder / CHECKPOINTS)
        self.audits = [callback for callback in trainer.callbacks if isinstance(callback, Audit)]
        for audit in self.audits:
            audit.adopt(**vars(built.audit) | {"report_dir": self.folder})
        if self.subcommand != "fit" and not self.audits:
            built.verbose = True
        if self.subcommand != "fit" and not own.ckpt_path and getattr(self.model, "untrained", False):
            rank_zero_warn("This audits a model with random weights. Give --ckpt_path or --model.weights.")
        return trainer

    def _wandb_logger(self, given: dict[str, Any]) -> WandbLogger:
        settings = {key: value for key, value in given.items() if value is not None}
        defaults: dict[str, Any] = {
            "name": os.environ.get("WANDB_NAME", self.folder.name),
            "project": os.environ.get("WANDB_PROJECT", "lightning-xai"),
            "settings": {"quiet": True},  # The run ends with our own summary.
        }
        if settings.get("save_dir", ".") == ".":
            settings["save_dir"] = settings.get("dir", self.folder)
        if (
            not settings.get("offline")
            and os.environ.get("WANDB_MODE") != "disabled"
            and not wandb_is_online()
        ):
            defaults["mode"] = "offline"
        return WandbLogger(**(defaults | settings))

    def after_fit(self) -> None:
        if self.config.fit.test_after_fit:
            saved = getattr(self.trainer.checkpoint_callback, "best_model_path", "")
            self.trainer.test(self.model, datamodule=self.datamodule, ckpt_path=saved or None, verbose=False)
        elif self.audits and self.trainer.enable_validation:
            # A run that stopped between audits must not end with a report on earlier weights.
            report, _ = self._latest()
            if report is None or report.about["step"] < self.trainer.global_step:
                self.trainer.validate(self.model, datamodule=self.datamodule, verbose=False)
        self._finish()

    def after_validate(self) -> None:
        self._finish()

    def after_test(self) -> None:
        self._finish()

    def _latest(self) -> tuple[Report | None, Path | None]:
        """The newest report and its page."""
        if not self.audits:
            return None, None
        report, root = self.audits[0].report, Path(self.audits[0].report_dir or self.folder)
        page = max(root.glob("xai/*/report.html"), key=os.path.getmtime, default=None)
        if report is None and page:  # Spawned ranks, and a run that was finished already, leave it on disk.
            report = Report.load(page.parent)
        return report, page

    @rank_zero_only
    def _finish(self) -> None:
        report, page = self._latest()
        lines = [f"Run folder: {self.folder}", *([f"Report: {page}"] if page else [])]
        if run := wandb.run:
            if run.offline:
                lines.append(
                    f"W&B ran offline. To upload: wandb sync {shlex.quote(str(Path(run.dir).parent))}"
                )
            run.finish()
        if report is not None:
            print(f"\n{report}")
        print("", *lines, sep="\n")


def _import_named_classes(args: list[str]) -> None:
    """The parser knows a class by its bare name, as in `--trainer.callbacks+=Calibration`, once imported."""
    for name in dir(lightning_xai):
        if any(name in arg or arg in ("-h", "--help") for arg in args):
            getattr(lightning_xai, name)


def wandb_is_online() -> bool:
    """Whether the user is logged in and has not switched W&B off. It never asks."""
    return os.environ.get("WANDB_MODE", "online") == "online" and wandb.login(prompt=False, verify=False)


def has_bf16(accelerator: object) -> bool:
    """Whether the hardware computes in bf16 itself. Emulation is slower than float32."""
    if accelerator in ("auto", "gpu", "cuda") and torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    on_cpu = accelerator == "cpu" or (accelerator == "auto" and not torch.backends.mps.is_available())
    return on_cpu and cpu_has_bf16()
