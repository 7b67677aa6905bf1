"""Partitions of an index range into consecutive spans."""

import itertools
from collections.abc import Iterable


def compute_spans(sizes: Iterable[int]) -> list[tuple[int, int]]:
    """Return the start and stop index of each of the consecutive parts with these `sizes`."""
    return list(itertools.pairwise(itertools.accumulate(sizes, initial=0)))


def split_by_count(total: int, part_count: int) -> list[int]:
    """Return `part_count` sizes that sum to `total` and differ by at most one."""
    bounds = (total * index // part_count for index in range(part_count + 1))
    return [stop - start for start, stop in itertools.pairwise(bounds)]


def split_by_size(total: int, max_size: int) -> list[int]:
    """Return the fewest nearly equal sizes of at most `max_size` that sum to `total`."""
    return split_by_count(total, max(1, -(-total // max_size)))


def generate_slices(total: int, size: int) -> list[slice]:
    """Return slices of `size` indices that cover `total`; one empty slice if `total` is 0."""
    return [slice(start, start + size) for start in range(0, total or 1, size)]
