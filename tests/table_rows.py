"""Compare rows of tables exactly: nesting, dtypes, shapes and values."""

import numpy as np


def exactly(value):
    """Plain data that is equal only for rows that are the same in every way."""
    if isinstance(value, dict):
        return {key: exactly(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [exactly(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return str(value.dtype), value.shape, repr(value.tolist())
    return type(value).__name__, repr(value)


def plainly(value):
    """The values alone, as Python's own, with "nan" for NaN."""
    if isinstance(value, dict):
        return {key: plainly(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plainly(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return plainly(value.tolist())
    return "nan" if value != value else value


def rows(pipeline):
    return plainly(list(pipeline))
