"""Group items by key, or batch them by size."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator


def group_by_key[T](items: Iterable[T], get_key: Callable[[T], Hashable]) -> list[list[T]]:
    """Return the lists of items with equal keys, in order of first appearance."""
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return list(groups.values())


def batch_by_size[T](
    items: Iterable[T], get_size: Callable[[T], float], max_size: float
) -> Iterator[list[T]]:
    """Yield consecutive items whose sizes sum to at most `max_size`, or one larger item."""
    batch: list[T] = []
    batch_size = 0.0
    for item in items:
        if batch and batch_size + get_size(item) > max_size:
            yield batch
            batch, batch_size = [], 0.0
        batch.append(item)
        batch_size += get_size(item)
    if batch:
        yield batch
