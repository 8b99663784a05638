"""Sizes past which a call is refused at once, before anything large is allocated."""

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
