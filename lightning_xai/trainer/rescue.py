"""When an audit fails in `fit`, the training run is saved, and the error says where."""

from pathlib import Path
from typing import Any

FAILED = "An audit failed."


def save(trainer: Any, folders: list[Path]) -> str:
    """Save a checkpoint in the first of rank 0's folders that takes it. Gives a sentence for the error."""
    strategy, reasons = trainer.strategy, []
    for folder in strategy.broadcast(list(dict.fromkeys(folders))):
        path, reason = folder / f"rescue-step{trainer.global_step}.ckpt", None
        try:
            trainer.save_checkpoint(path, weights_only=False)
        except Exception as error:
            reason = f"{path}: {error}"
            # The ranks that had nothing to write are waiting at the end of `save_checkpoint`.
            strategy.barrier()
        if (reason := strategy.broadcast(reason)) is None:
            return f"{FAILED} Training is saved: resume with `fit(..., ckpt_path={str(path)!r})`."
        reasons.append(reason)
    return f"{FAILED} Training could not be saved either ({'; '.join(reasons)})."


def with_note(error: Exception, note: str) -> Exception:
    """The error with the note in its text, and of the same type wherever that can be."""
    args, text = error.args, str(error)
    error.args = (f"{args[0]}\n{note}",) if len(args) == 1 and isinstance(args[0], str) else (*args, note)
    if FAILED in str(error):
        return error
    # Some errors make their text from other fields than `args`.
    error.args = args
    noted: Exception
    if isinstance(error, OSError):
        noted = OSError(error.errno, f"{text.removeprefix(f'[Errno {error.errno}] ')}\n{note}")
    else:
        noted = RuntimeError(f"{type(error).__name__}: {text}\n{note}")
    noted.__cause__ = error
    return noted
