"""An audit as a Lightning callback. A Trainer's first audit hands each hook to the `Session` of all."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import lightning.pytorch as lightning
import pytorch_lightning

from lightning_xai.engine.audit import BaseAudit
from lightning_xai.trainer.session import Session

HOOKS = ["setup", "teardown", *(name for name in vars(Session) if name.startswith("on_"))]
# The sanity check is not audited, but its step is watched.
IN_SANITY_CHECK = ("on_validation_batch_start", "on_validation_batch_end", "on_exception")


# Each package's Trainer accepts only its own base class.
class Audit(BaseAudit, lightning.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """A Lightning callback that can also be handed to `evaluate`. A new audit writes `observe`."""

    _session: Session | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        """Every hook reaches the session, also one that a subclass overrides without calling `super`."""
        super().__init_subclass__(**options)
        for name in HOOKS:
            setattr(cls, name, _serving(name, getattr(cls, name)))

    @property
    def state_key(self) -> str:
        return f"{type(self).__qualname__}[{self.name}]"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_session"}

    def _serve(self, hook: str, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if hook in ("setup", "teardown"):
            audits = [callback for callback in trainer.callbacks if isinstance(callback, Audit)]
            leads = hook == "setup" and self is audits[0] and trainer.state.fn != "predict"
            self._session = Session(audits, trainer) if leads else None
        elif self._session and (hook in IN_SANITY_CHECK or not trainer.sanity_checking):
            getattr(self._session, hook)(*args, **kwargs)


def _serving(name: str, own: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(own)
    def hook(self: Audit, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> Any:
        # Only where Lightning calls it, and not again through `super`.
        if getattr(type(self), name) is hook:
            self._serve(name, trainer, *args, **kwargs)
        return own(self, trainer, pl_module, *args, **kwargs)

    return hook
