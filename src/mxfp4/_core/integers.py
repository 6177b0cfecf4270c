"""Rounding helpers for sizes."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def next_power_of_two(a: int) -> int:
    return 1 << (a - 1).bit_length()
