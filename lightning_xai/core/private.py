"""Every use of another library's private names. When one of them changes, this is the file to mend."""

import copy
import pickle
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

# What `no_grad` and `enable_grad` call, and so what a TorchFunctionMode sees of them.
SET_GRAD_ENABLED = torch._C._set_grad_enabled


def base_of(view: Tensor) -> Tensor | None:
    return view._base


def uncompiled(module: Any) -> Any:
    return getattr(module, "_orig_mod", module)


def plain_name(name: str) -> str:
    """A module's name, the same whether or not the model is compiled."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def is_compiled(model: nn.Module) -> bool:
    return any(
        hasattr(vars(part).get("forward", getattr(type(part), "forward", None)), "_torchdynamo_orig_callable")
        or uncompiled(part) is not part
        or part._compiled_call_impl is not None
        for part in model.modules()
    )


def eagerly() -> AbstractContextManager[Any]:
    """Runs whatever is compiled as it was written. Nothing is, unless the compiler has been imported."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def hook_tables(module: nn.Module) -> list[dict[Any, Any]]:
    return [table for name, table in vars(module).items() if "_hooks" in name and isinstance(table, dict)]


def cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def with_own_workers(loader: Any) -> Any:
    """A copy of a DataLoader that does not share the persistent workers of the original."""
    own = copy.copy(loader)
    vars(own).update(persistent_workers=False, _iterator=None, batch_sampler=copy.copy(loader.batch_sampler))
    return own


def unsharded(sampler: Any) -> Any:
    """What a distributed sampler deals out. Lightning's wraps the user's own sampler."""
    return getattr(sampler.dataset, "_sampler", range(len(sampler.dataset)))


def loaders_of(loop: Any) -> Any:
    """The loaders of one of Lightning's loops, which asks for them only when it first runs."""
    if loop._combined_loader is None and loop._data_source.is_defined():
        return loop._data_source.dataloader()
    return loop._combined_loader


def logging_step(trainer: Any) -> int:
    """The step at which Lightning will log this pass's scalars. It is not `global_step`."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped - trainer.training


def key_prefix(wandb_logger: Any) -> str:
    return wandb_logger._prefix


def saves_between_validations(callback: Any) -> bool:
    return any(getattr(callback, name, None) for name in ("_every_n_train_steps", "_train_time_interval"))


@contextmanager
def stand_in_trainer(model: Any) -> Iterator[None]:
    """Lets a LightningModule with no Trainer ask `self.trainer.training`, as batch hooks often do."""
    if getattr(model, "_trainer", True) is not None:
        yield
        return
    others = dict.fromkeys(["training", "testing", "predicting", "sanity_checking"], False)
    model._trainer = SimpleNamespace(validating=True, evaluating=True, **others)
    try:
        yield
    finally:
        model._trainer = None


class _Parcel:
    """Pickles as the name of a file, and unpickles as the value that it left there."""

    def __init__(self, value: Any) -> None:
        with tempfile.NamedTemporaryFile(delete=False) as file:
            pickle.dump(value, file)
        self.path = Path(file.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _collected, (self.path,)


def _collected(path: Path) -> Any:
    try:
        return pickle.loads(path.read_bytes())
    finally:
        path.unlink()


def return_by_file(launcher: Any) -> None:
    """Has this spawned worker hand its results to the parent in a file, as it does its weights.

    The parent reads its pipe only once the workers have ended, so results that overfill it block both.
    """
    if collect := getattr(launcher, "_collect_rank_zero_results", None):
        launcher._collect_rank_zero_results = lambda *args: (found := collect(*args)) and _Parcel(found)


def subcommand_parser(cli: Any, command: str | None) -> Any:
    return cli._parser(command)


def lrp_epsilon_rule() -> Any:
    from captum.attr._utils.lrp_rules import EpsilonRule

    return EpsilonRule()
