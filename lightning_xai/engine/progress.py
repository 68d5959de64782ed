"""Progress bars. Each gives a function that advances it by a share of the whole pass."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from tqdm.auto import tqdm

Advance = Callable[[float], object]
Bar = Callable[[], AbstractContextManager[Advance]]

LABEL = "Auditing"
# A pass that is over sooner shows no bar of its own.
DELAY_SECONDS = 2.0


@contextmanager
def hidden() -> Iterator[Advance]:
    yield lambda share: None


@contextmanager
def plain() -> Iterator[Advance]:
    layout = "{l_bar}{bar}| {elapsed}"
    with tqdm(total=1 + 1e-9, desc=LABEL, bar_format=layout, leave=False, delay=DELAY_SECONDS) as bar:
        yield bar.update


@contextmanager
def within_rich(display: Any) -> Iterator[Advance]:
    """A row of the Trainer's Rich display, which would print each update of another bar on a new line."""
    task = display.add_task(LABEL, total=100)
    try:
        yield lambda share: display.update(task, advance=100 * share, refresh=True)
    finally:
        # Hidden, not removed: Lightning finds its own rows by their place.
        display.update(task, visible=False, refresh=True)
