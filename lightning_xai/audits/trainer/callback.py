"""The Lightning hooks. The first audit of a Trainer hands them to one `Session`, which serves all of them."""

from typing import Any

import lightning.pytorch as lightning
import pytorch_lightning

from lightning_xai.audits.trainer.session import Session


class AuditCallback(lightning.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """A callback to both packages: each one's Trainer accepts only its own base class."""

    _session: Session | None = None

    @property
    def state_key(self) -> str:
        # Nothing is stored under it. It only has to differ between audits of one class.
        return f"{type(self).__qualname__}@{id(self)}"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_session"}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        audits: list[Any] = [
            callback for callback in trainer.callbacks if isinstance(callback, AuditCallback)
        ]
        self._session = Session(audits, trainer) if self is audits[0] and stage != "predict" else None

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._session = None

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        if self._session:
            self._session.raise_failure()
            self._session.rehearse()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._session:
            self._session.end_epoch()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._session:
            self._session.finish()

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, *args: Any, **kwargs: Any
    ) -> None:
        if self._session and not trainer.sanity_checking:
            self._session.start_batch(batch)

    # A batch hook sees the weights that validation sees, in whatever order averaged ones are swapped in.
    def on_validation_batch_end(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        if self._session and not trainer.sanity_checking:
            self._session.end_batch()

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._session and not trainer.sanity_checking:
            self._session.log()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._session and not self._session.fitting:
            self._session.finish()

    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._session:
            self._session.interrupted()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._session:
            self._session.record.save_history(checkpoint)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._session:
            self._session.resume(checkpoint)
