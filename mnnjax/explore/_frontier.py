"""The best trade-offs between two costs."""

import numpy as np


def undominated(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The indices of the points that no other beats in both, by rising x, where less is better."""
    order = np.lexsort((y, x))
    return order[np.append(True, y[order][1:] < np.minimum.accumulate(y[order])[:-1])]
