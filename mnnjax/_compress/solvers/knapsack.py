"""Chooses one option for each layer, for the best trade-off between a size and a cost."""

from collections.abc import Sequence

import numpy as np

_MOST_PARTIAL_CHOICES = 50_000  # past this many, the search thins them out and is no longer exact


def undominated(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Returns the indices of the points that no other beats in both, by rising x, where less is better."""
    order = np.lexsort((y, x))
    return order[np.append(True, y[order][1:] < np.minimum.accumulate(y[order])[:-1])]


def least_cost(sizes: Sequence[np.ndarray], costs: Sequence[np.ndarray], budget: float) -> list[int]:
    """Picks one option of each item, with the least total cost whose total size is within `budget`.

    After each item it keeps only the partial choices that no other beats in both size and cost.
    """
    spare = budget - sum(size.min() for size in sizes)
    used, cost, steps = np.zeros(1, np.int64), np.zeros(1), []
    for own_sizes, own_costs in zip(sizes, costs, strict=True):
        used = (used[:, None] + own_sizes - own_sizes.min()).ravel()
        cost = (cost[:, None] + own_costs).ravel()
        order = undominated(used, cost)
        order = order[used[order] <= spare]
        thinned = np.linspace(0, len(order) - 1, min(len(order), _MOST_PARTIAL_CHOICES))
        order = order[thinned.round().astype(int)]
        used, cost = used[order], cost[order]
        steps.append(np.divmod(order, len(own_sizes)))
    chosen, at = [], len(used) - 1
    for before, option in reversed(steps):
        chosen.append(int(option[at]))
        at = before[at]
    return chosen[::-1]
