"""Rounds and formats sizes, and holds one that the options and the contract share."""

DEFAULT_MAX_LOGPROBS = 20  # Alternatives beside a token, as OpenAI allows.


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


def round_up(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit


def format_bytes(count: int) -> str:
    for name, unit in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= unit:
            return f"{count / unit:.1f} {name}"
    return f"{count} B"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
