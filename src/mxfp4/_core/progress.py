"""Shows on standard error how far a long job has come."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from mxfp4._core.text import printable

Show = Callable[[float, str], None]  # takes the share that is done, and what was done last


@contextmanager
def showing_progress(title: str, log_lines: int = 10) -> Iterator[Show]:
    """A bar on a terminal. A log cannot redraw one, so it gets at most `log_lines` lines."""
    console, logged = Console(stderr=True), 0
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(title, total=1)

        def show(share: float, text: str) -> None:
            nonlocal logged
            bar.update(task, completed=share, description=escape(f"{title}: {printable(text)}"))
            if not console.is_terminal and (step := int(share * log_lines)) > logged:
                logged = step
                print(f"[{share:4.0%}] {printable(text)}", file=sys.stderr)

        yield show
