"""Amounts of memory, as people write them."""

import re


def parse_bytes(amount: int | str, name: str = "memory") -> int:
    """Bytes, from a number of them or from text such as `"2GiB"` or `"500 MB"`."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])(I?))?B?", str(amount).strip().upper())
    if not match or float(match[1]) == 0:
        raise ValueError(f'{name} must be a number of bytes or text such as "2GiB", not {amount!r}')
    power = " KMGT".index(match[2] or " ")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def format_bytes(count: float) -> str:
    """Text such as `"1.5 GiB"`."""
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
