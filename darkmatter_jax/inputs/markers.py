"""Find numbers that a data file uses to mark a missing value, such as the -99.99 and -999 of the French library."""

import numpy as np

# The last two are -99.99 and -999 once percentages have been divided by 100.
_MARKERS = np.array([-99.99, -999, -999.99, -9999, -0.9999, -9.99])
_SINGLE_PRECISION = 2e-7
# Mean absolute deviations below the least other value. A few wild returns would inflate a standard deviation.
_FAR = 4
_FEWEST_ROWS = 5
_BLOCKS = 32


def _is_marker(values: np.ndarray) -> np.ndarray:
    matches = np.abs(values[..., None] - _MARKERS) <= -_SINGLE_PRECISION * _MARKERS
    return np.asarray(matches.any(axis=-1))


def _column_minima(values: np.ndarray) -> np.ndarray:
    if values.ndim > 1 and values.flags.c_contiguous and (length := len(values) // _BLOCKS):
        # NumPy reduces a few long rows many times faster than many short ones.
        whole = length * _BLOCKS
        blocks = values[:whole].reshape(length, _BLOCKS, *values.shape[1:])
        values = np.concatenate([np.fmin.reduce(blocks, axis=0), values[whole:]])
    return np.fmin.reduce(values, axis=0)


def _marked_rows(column: np.ndarray) -> np.ndarray:
    """The rows of markers that lie far below all the other values."""
    suspect = _is_marker(column)
    others = column[~suspect & np.isfinite(column)]
    if not len(others):
        return np.flatnonzero(suspect)
    is_far = column < others.min() - _FAR * np.abs(others - np.median(others)).mean()
    # A loss of 9.99% is ordinary, so -9.99 is a marker only among returns in decimals.
    is_loss = (np.round(column, 2) == -9.99) & (others.min() < -1)
    return np.flatnonzero(suspect & is_far & ~is_loss)


def marked_columns(values: np.ndarray) -> dict[tuple[int, ...], np.ndarray]:
    """The rows that hold a marker, for each column of an (n, ...) array that has any."""
    if values.ndim == 0 or len(values) < _FEWEST_ROWS:
        return {}
    # Such a marker is its column's least value, so clean data costs one pass.
    suspect = _is_marker(_column_minima(values))
    if not suspect.any():
        return {}
    found = {column: _marked_rows(values[:, *column]) for column in map(tuple, np.argwhere(suspect).tolist())}
    return {column: rows for column, rows in found.items() if len(rows)}


def marker_error(title: str, column: np.ndarray, rows: np.ndarray, where: str) -> ValueError:
    """The error for a column with markers in these rows, of which ``where`` describes the first."""
    return ValueError(
        f"{title} has {column[rows[0]]:g} in {where}, far below its other values. Data files mark a missing value so; "
        f"{len(rows)} of its {len(column)} rows are affected. Fill those values or drop the rows. If the value is "
        "real, change it in the sixth digit."
    )
