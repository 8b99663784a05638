"""Sizes past which a call is refused at once, before anything large is allocated."""

import re

import psutil

from jaxcl._core.checks import format_bytes

FEW_BYTES = 2**26  # For less than this, `check_memory` is not worth its time.
LIMITS = {
    "features": 16_384,
    "a column's categories": 1_000,
    "classes": 5_000,
    "cells": 1_000_000,
    "experts": 2_000,
    "window": 10_000,
    "ensemble classes": 256,
    "online classes": 1_024,
    "all filters' features": 4_096,
    "forecasts": 100,
    "quantiles": 1_000,
    "delay": 10_000,
    "users": 1_000_000,
    "bytes of a user": 2**29,
}


class WouldNotFitError(ValueError, MemoryError):
    """A size is past a limit, and so past the memory that may be used."""


def check_limit(what: str, size: int, advice: str) -> None:
    """Refuse a size past its limit."""
    if size > LIMITS[what]:
        raise ValueError(f"{what}: {size:,} is more than the limit of {LIMITS[what]:,}. {advice}")


def check_memory(what: str, needed: int, advice: str) -> None:
    """Refuse something that needs more bytes than the machine has free."""
    if needed > (free := psutil.virtual_memory().available):
        raise WouldNotFitError(
            f"{what} would need {format_bytes(needed)}, and the machine has "
            f"{format_bytes(free)} free. {advice}"
        )


def parse_bytes(amount: int | str, name: str = "memory") -> int:
    """Return a number of bytes, given as a number or as text such as `"2GiB"` or `"500 MB"`."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])(I?))?B?", str(amount).strip().upper())
    if not match or float(match[1]) == 0:
        raise ValueError(f'{name} must be a number of bytes or text such as "2GiB", not {amount!r}')
    power = " KMGT".index(match[2] or " ")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)
