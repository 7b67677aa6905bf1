"""The fixed binary tree in which the results of blocks are combined.

A task combines the subtrees that its blocks complete, so the grouping of blocks changes no bit.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

type Combine = Callable[[Any, Any], Any]

type Subtrees = dict[int, Any]
"""The results of complete subtrees, by root node. Node k has the children 2k and 2k + 1."""


def get_first_leaf(leaf_count: int) -> int:
    return 1 << (leaf_count - 1).bit_length()


def reduce_nodes(combine: Combine, nodes: Iterable[tuple[int, Any]]) -> Subtrees:
    subtrees: Subtrees = {}
    for node, result in nodes:
        while node ^ 1 in subtrees:
            pair = subtrees.pop(node ^ 1), result
            node, result = node // 2, combine(*pair) if node % 2 else combine(*reversed(pair))
        subtrees[node] = result
    return subtrees


def merge_subtrees(combine: Combine, *parts: Subtrees) -> Subtrees:
    return reduce_nodes(combine, (node for subtrees in parts for node in subtrees.items()))


def finalize_reduction(combine: Combine, *parts: Subtrees) -> Any:
    """Return the result of `parts`, which together cover all leaves."""
    subtrees = merge_subtrees(combine, *parts)
    return functools.reduce(combine, (subtrees[node] for node in sorted(subtrees)))
