"""Arithmetic on sizes that are known when a kernel is compiled."""

LINE_BYTES = 64  # of a cache line
LINE = LINE_BYTES // 4  # in 32-bit words


def ceil_div(count: int, divisor: int) -> int:
    return -(-count // divisor)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def padded_stride(words: int) -> int:
    """An odd number of cache lines, so that rows do not fight for cache sets."""
    return (ceil_div(words, LINE) | 1) * LINE
