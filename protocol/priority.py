"""Which priorities a replay table takes, and the weight that each gives its row."""

from __future__ import annotations

import numpy as np

from feedline.protocol.calls import TableSettings
from feedline.protocol.dtypes import Array
from feedline.protocol.errors import UsageError

_LIGHTEST, _HEAVIEST = float(np.finfo(np.float32).tiny), 1e38


def weights_of(priorities: Array, settings: TableSettings) -> Array:
    """priority ** alpha, as float32. No priority above 0 is rounded to 0."""
    if not len(priorities):
        return np.zeros(0, np.float32)
    lowest, highest = priorities.min(), priorities.max()
    if not (lowest >= 0 and highest < np.inf):
        raise UsageError(f"priorities must be finite and not negative, and one is {highest if lowest >= 0 else lowest}")
    if highest > 1 and settings.alpha * np.log(highest) > np.log(_HEAVIEST):
        raise UsageError(f"the priority {highest:g} is too large: priority ** alpha must be at most {_HEAVIEST:g}")
    weights = np.abs(priorities) ** settings.alpha  # A table takes -0.0 for a row that is gone.
    return np.where(priorities > 0, np.maximum(weights, _LIGHTEST), weights).astype(np.float32)
