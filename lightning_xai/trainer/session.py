"""One `fit`, `validate` or `test`: decides which audits are due, runs their shared pass, and logs it."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from lightning_xai.core.private import logging_step, return_by_file
from lightning_xai.core.seeding import keeping_random_state
from lightning_xai.engine.audit import BaseAudit
from lightning_xai.engine.evaluate import audit_all, check_audits
from lightning_xai.engine.ranks import OtherRankFailed, Ranks
from lightning_xai.reporting.folders import check_writable
from lightning_xai.reporting.report import Report
from lightning_xai.trainer import lookups, monitors, rescue
from lightning_xai.trainer.record import Record
from lightning_xai.trainer.watch import Watch

# The samples of `fast_dev_run`, and of the trial pass that finds a misspelt monitor.
TRIAL_SAMPLES = 8


class Session:
    """Its `on_` methods are Lightning's hooks, without the Trainer and the module."""

    def __init__(self, audits: Sequence[BaseAudit], trainer: Any) -> None:
        lookups.check_strategy(trainer.strategy)
        return_by_file(trainer.strategy.launcher)
        self.audits, self.trainer = check_audits(audits), trainer
        self.ranks = Ranks(trainer.global_rank, trainer.world_size)
        self.fitting = trainer.state.fn == "fit"
        self.stage = "test" if trainer.state.fn == "test" else "val"
        self.record = Record(self.stage)
        self._rehearsed = self._begun = self._finished = False
        self._watch = Watch(trainer, self.ranks)
        self._loaded: dict[str, int] = {}
        # What this validation will log; None until it is measured.
        self._values: dict[str, float] | None = None
        self._failure: Exception | None = None
        self._said: set[str] = set()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.record.save_history(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.fitting:
            self.record.load_history(checkpoint)
        else:
            # After a fit, the Trainer's counters are its last epoch's, whichever checkpoint is tested.
            self._loaded = {"epoch": checkpoint["epoch"], "step": checkpoint["global_step"]}

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        """Try every setting before the first training step."""
        self.raise_failure()
        trainer = self.trainer
        # Lazy weights must be drawn by training's own first batch, so then it waits for the second.
        if self._rehearsed or self._lazy():
            return
        self._rehearsed = True
        if trainer.limit_val_batches == 0:
            self._say(["Validation is switched off by `limit_val_batches=0`, so no audit runs in this fit."])
            return
        for audit in self.audits:
            monitors.check_aligned(trainer, audit)
        try:
            self._say(self._together(lambda: self._run(self.audits, rehearsal=True)).notes)
        except ValueError as error:
            if not self._watch.may_settle(error):
                raise
        if watched := [audit for audit in self.audits if monitors.watched(trainer, audit)]:
            try:
                trial = self._together(lambda: self._run(watched, trial=True))
            except (ValueError, OtherRankFailed):
                # An audit may need more samples than a trial has. Its first real pass checks the key.
                return
            for audit in watched:
                monitors.check_spelling(trainer, audit, trial)

    def _lazy(self) -> bool:
        parameters = self.trainer.lightning_module.parameters()
        return self.trainer.global_step == 0 and any(map(nn.parameter.is_lazy, parameters))

    def on_validation_start(self) -> None:
        self._begun = False

    def on_validation_batch_start(self, batch: Any, *_: Any, **__: Any) -> None:
        if not self._begun:
            self._begun, early = True, self.trainer.sanity_checking
            self._watch.start(batch, [audit for audit in self.audits if early or self._due(audit)])

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        """A batch hook sees the weights that validation sees, whenever averaged ones are swapped in."""
        self._watch.finish()
        if self._values is None and not self.trainer.sanity_checking and lookups.free_to_read(self.trainer):
            self._values = self._measure()

    def on_train_epoch_end(self) -> None:
        """A fit with no validation is audited after each epoch."""
        if not self.trainer.enable_validation and self.trainer.limit_val_batches != 0:
            self.on_validation_epoch_end()
        self.raise_failure()

    def on_validation_epoch_end(self) -> None:
        values, self._values = self._measure() if self._values is None else self._values, None
        self.trainer.lightning_module.log_dict(
            values,
            on_step=False,
            on_epoch=True,
            batch_size=1,
            add_dataloader_idx=False,
            # Every rank has the same values; without this Lightning warns that they might not.
            sync_dist=self.ranks.size > 1,
        )

    def on_validation_end(self) -> None:
        if not self.fitting:
            self.on_train_end()

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end

    def _due(self, audit: BaseAudit) -> bool:
        trainer, every = self.trainer, audit.every_n_epochs or 1
        if not self.fitting or every == 1:
            return True
        epochs = trainer.current_epoch + 1
        since = (trainer.enable_validation and trainer.check_val_every_n_epoch) or 1
        # The last validation is always audited, so that the report is about the final weights.
        last = 0 < (trainer.max_epochs or 0) < epochs + since or 0 < trainer.max_steps <= trainer.global_step
        return last or epochs // every > (epochs - since) // every

    def _measure(self) -> dict[str, float]:
        if due := [audit for audit in self.audits if self._due(audit)]:
            with self._holding_failure():
                return self._together(lambda: self._audit(due))
        return {}

    def _audit(self, due: list[BaseAudit]) -> dict[str, float]:
        trainer, new = self.trainer, self._run(due)
        self._say(new.notes)
        sections = {section.name: section for section in new.sections}
        watched = {key: audit for audit in due for key, _ in monitors.watched(trainer, audit)}
        keyed = {f"{self.stage}_{name}/{stat.path}": stat for name, s in sections.items() for stat in s.stats}
        values = {key: stat.value for key, stat in keyed.items() if stat.logged or key in watched}
        report = self.record.add(new, [audit.name for audit in self.audits], trend=self.fitting)
        for audit in self.audits:
            audit.report = report
        if trainer.is_global_zero and not trainer.fast_dev_run:
            self.record.publish(self._root(), trainer.loggers, logging_step(trainer))
        for key, audit in watched.items():
            monitors.check_present(key, values, sections.get(audit.name), new.notes)
        return values

    def _run(self, audits: list[BaseAudit], rehearsal: bool = False, trial: bool = False) -> Report:
        trainer = self.trainer
        if trainer.is_global_zero and not trainer.fast_dev_run and self.record.folder is None:
            check_writable(self._root() / "xai")
        loaders = lookups.loaders(trainer)
        data, shifts = lookups.data_and_shifts(trainer, loaders)
        for audit in audits:
            own = shifts if audit.shifts is None else audit.shifts
            lookups.check_data(data if audit.data is None else audit.data, own)
        runtime = lookups.runtime(trainer, self.stage, self.ranks, loaders)
        runtime.about, runtime.rehearsal = runtime.about | self._loaded, rehearsal
        runtime.settle = self._watch.settled
        if trainer.fast_dev_run or trial:
            runtime = replace(runtime, most_samples=TRIAL_SAMPLES, most_batches=1)
        with lookups.as_validation(trainer):
            return audit_all(trainer.lightning_module, data, audits, shifts, None, runtime)

    def _together(self, work: Callable[[], Any]) -> Any:
        with keeping_random_state(self.trainer.strategy.root_device):
            return self.ranks.together(work)

    def _say(self, notes: list[str]) -> None:
        for note in notes:
            if note not in self._said and self.trainer.is_global_zero:
                warnings.warn(note, stacklevel=1)
        self._said.update(notes)

    def _root(self) -> Path:
        chosen = next((audit.report_dir for audit in self.audits if audit.report_dir), None)
        return Path(chosen) if chosen else lookups.log_folder(self.trainer)

    @contextmanager
    def _holding_failure(self) -> Iterator[None]:
        """In `fit` a failure waits for validation to end, when the training weights are back to be saved."""
        try:
            yield
        except Exception as error:
            if not self.fitting:
                raise
            self._failure = error
            monitors.forget(self.trainer, self.audits)

    def raise_failure(self) -> None:
        """Save the training run's progress, and say where in the error."""
        if self._failure is None:
            return
        error, self._failure = self._failure, None
        # First with the checkpoints, since it may be the reports' folder that failed.
        folders = [lookups.log_folder(self.trainer), self._root()] if self.trainer.is_global_zero else []
        raise rescue.with_note(error, rescue.save(self.trainer, folders))

    def on_train_end(self) -> None:
        self.raise_failure()
        self._finished = True
        with self._holding_failure():
            self._together(lambda: self.record.finish(self.trainer.loggers))
        self.raise_failure()

    def on_exception(self, _: BaseException) -> None:
        self._watch.stop()
        # A monitor may have stopped at the key that a failed audit did not log.
        self.raise_failure()
        if not self._finished:
            # A page that cannot be written must not hide the error that ended the run.
            with suppress(Exception):
                self.record.finish([])
