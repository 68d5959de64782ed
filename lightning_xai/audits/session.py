"""One `fit`, `validate` or `test`: decides which audits are due, runs their shared pass, and logs it."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_xai.audits import monitors, surroundings
from lightning_xai.audits.record import Record
from lightning_xai.engine.evaluate import audit_all, check_audits
from lightning_xai.engine.ranks import Ranks
from lightning_xai.reporting.report import Report
from lightning_xai.seeding import keeping_random_state

if TYPE_CHECKING:
    from lightning_xai.audits.base import Audit


class Session:
    def __init__(self, audits: "list[Audit]", trainer: Any) -> None:
        surroundings.check_strategy(trainer.strategy)
        self.audits, self.trainer = check_audits(audits), trainer
        self.fitting = trainer.state.fn == "fit"
        self.stage = "test" if trainer.state.fn == "test" else "val"
        self.record = Record(self.stage)
        self.without_validation = False
        self._measured = False
        self._values: dict[str, float] | None = None
        self._failure: Exception | None = None
        self._said: set[str] = set()
        self._finished = False

    def start_training(self) -> None:
        trainer = self.trainer
        if trainer.limit_val_batches == 0:
            self._say(
                ["Validation is switched off by `limit_val_batches=0`, so no audit runs during this fit."]
            )
            return
        for audit in self.audits:
            monitors.check_aligned(trainer, audit)
        self.without_validation = not trainer.enable_validation
        self._run(self.audits, rehearsal=True)

    def _due(self, audit: "Audit") -> bool:
        trainer, every = self.trainer, audit.every_n_epochs or 1
        if not self.fitting or every == 1:
            return True
        epochs, since = (
            trainer.current_epoch + 1,
            1 if self.without_validation else trainer.check_val_every_n_epoch or 1,
        )
        # The last epoch is always audited, so that the report is about the final weights.
        return epochs // every > (epochs - since) // every or epochs == trainer.max_epochs

    def _run(self, audits: "list[Audit]", rehearsal: bool = False) -> Report:
        trainer = self.trainer
        with keeping_random_state(trainer.strategy.root_device):
            data, shifts = surroundings.data_and_shifts(trainer)
            if data is None and any(audit.data is None for audit in audits):
                raise ValueError(
                    "The audits have no data: the Trainer has no validation loader. Give it one, or give the audits "
                    "`data=loader`."
                )
            for audit in audits:
                named = shifts if audit.shifts is None else audit.shifts
                surroundings.check_rereadable(
                    data if audit.data is None else audit.data, *(named or {}).values()
                )
            host = surroundings.host(trainer, self.stage)
            module, stage = trainer.lightning_module, trainer.state.stage
            # Batch hooks ask the Trainer whether to augment.
            trainer.validating = trainer.training or trainer.validating
            try:
                report = audit_all(module, data, audits, shifts, None, host, rehearsal)
            finally:
                trainer.state.stage = stage
        self._say(report.notes)
        return report

    def _say(self, notes: list[str]) -> None:
        for note in notes:
            if note not in self._said and self.trainer.is_global_zero:
                warnings.warn(note, stacklevel=1)
        self._said.update(notes)

    def measure(self) -> None:
        """Run the pass, once in each validation. In `fit` a failure waits until the weights can be saved."""
        if self._measured:
            return
        self._measured = True
        if not (due := [audit for audit in self.audits if self._due(audit)]):
            return
        try:
            self._values = self._measure(due)
        except Exception as error:
            if not self.fitting:
                raise
            self._failure = error

    def _measure(self, due: "list[Audit]") -> dict[str, float]:
        trainer = self.trainer
        new = self._run(due)
        sections = {section.name: section for section in new.sections}
        watched = {key: audit for audit in due for key, _ in monitors.watched(trainer, self.stage, audit)}
        keyed = {f"{self.stage}_{name}/{stat.path}": stat for name, s in sections.items() for stat in s.stats}
        values = {key: stat.value for key, stat in keyed.items() if stat.logged or key in watched}
        report = self.record.add(new, [audit.name for audit in self.audits], trend=self.fitting)
        for audit in self.audits:
            audit.report = report
        step = trainer.fit_loop.epoch_loop._batches_that_stepped
        # Lightning counts a training step only after the validation that follows it.
        self._on_first_rank(lambda: self.record.publish(self._root(), trainer.loggers, step))
        for key, audit in watched.items():
            monitors.check_present(key, values, sections.get(audit.name), new.notes)
        return values

    def _on_first_rank(self, work: Any) -> None:
        trainer = self.trainer
        if not trainer.fast_dev_run:
            with keeping_random_state(trainer.strategy.root_device):
                Ranks(trainer.global_rank, trainer.world_size).together(
                    lambda: trainer.is_global_zero and work()
                )

    def _root(self) -> Path:
        chosen = next((audit.report_dir for audit in self.audits if audit.report_dir), None)
        return chosen or surroundings.log_folder(self.trainer)

    def log(self) -> None:
        if self._values:
            self.trainer.lightning_module.log_dict(
                self._values,
                on_step=False,
                on_epoch=True,
                batch_size=1,
                add_dataloader_idx=False,
                # Every rank has the same values; without this Lightning warns that they might not.
                sync_dist=self.trainer.world_size > 1,
            )
        self._values = None

    def close_pass(self) -> None:
        self._measured = False
        if self._failure is not None:
            raise self._rescued()
        if not self.fitting:
            self.finish()

    def _rescued(self) -> Exception:
        """Save the training run's progress, and say where in the error."""
        error, self._failure = self._failure, None
        assert error is not None
        folder = self.record.claim(self._root()) if self.trainer.is_global_zero else None
        path = self.trainer.strategy.broadcast(folder) / "rescue.ckpt"
        self.trainer.save_checkpoint(path, weights_only=False)
        note = f"An audit failed, and training so far is saved. Resume with `trainer.fit(..., ckpt_path={str(path)!r})`."
        self._say([note])
        if len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (f"{error.args[0]}\n{note}",)
        return error

    def finish(self) -> None:
        self._finished = True
        self._on_first_rank(lambda: self.record.finish(self.trainer.loggers))

    def interrupted(self, exception: BaseException) -> None:
        if self.trainer.is_global_zero and not self._finished:
            self.record.finish([])
        if self._failure is not None:
            # A monitor that came first has stopped at the key that the failed audit did not log.
            raise self._rescued() from exception
