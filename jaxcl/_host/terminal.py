"""Messages and progress bars, on standard error.

Text from a user's data is never taken for markup or for control codes.
"""

import sys
from typing import Any

from rich.console import Console
from rich.progress import Progress


def printable(value: Any) -> str:
    """Return a value as text, with its control characters spelled out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def say(message: Any) -> None:
    """Tell the user something, on one line."""
    print(printable(" ".join(str(message).splitlines())), file=sys.stderr)


def progress(shown: bool = True) -> Progress:
    """Return rich's progress bars. They show only on a terminal, and vanish when they are done."""
    console = Console(stderr=True)
    # An older rich ends even a hidden bar with a new line, unless its console is quiet.
    console.quiet = not (shown and console.is_terminal)
    return Progress(console=console, transient=True, redirect_stdout=False, disable=console.quiet)
