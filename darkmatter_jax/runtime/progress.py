"""Signs of life during a long wait. They show only on a terminal or in a notebook, and leave nothing behind."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

lazy from tqdm import tqdm

_NOTICE_DELAY = 2.0


def _line(*, hidden: bool = False, **options: Any) -> Any:
    disable = True if hidden else False if "ipykernel" in sys.modules else None
    return tqdm(leave=False, disable=disable, **options)


def progress_bar(total: int, unit: str, *, done: int = 0, hidden: bool = False) -> Any:
    """A bar that appears after a second."""
    return _line(hidden=hidden, total=total, initial=done, unit=unit, unit_scale=True, delay=1)


@contextlib.contextmanager
def notice(text: str) -> Iterator[None]:
    """Show this text if the block takes long. A thread does it, since the block may be one call that never yields."""
    done = threading.Event()

    def show() -> None:
        if not done.wait(_NOTICE_DELAY):
            with _line(bar_format=text):
                done.wait()

    watcher = threading.Thread(target=show, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
