"""Warnings that point at the caller's own line."""

import inspect
import warnings


def warn(message: str | Warning) -> None:
    """Warn from the first frame outside jaxcl."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("jaxcl."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
