"""The largest problems that are accepted. Shapes alone decide, so a refusal allocates and compiles nothing."""

import math

MOST_MOMENTS = 5_000
MOST_FREE_PARAMETERS = 2_000
MOST_PARAMETERS = 100_000
MOST_ENTRIES = 250_000_000


def _require_at_most(count: int, most: int, what: str, remedy: str) -> None:
    if count > most:
        raise ValueError(f"There are too many {what}: {count:,}, where the limit is {most:,}. {remedy}")


def require_entries(what: str, shape: tuple[int, ...], remedy: str) -> None:
    """Refuse to make an array of this shape if it is too large."""
    if (entries := math.prod(shape)) > MOST_ENTRIES:
        raise ValueError(
            f"{what} would be too large: {' x '.join(f'{length:,}' for length in shape)} numbers "
            f"({8 * entries / 1e9:,.1f} GB), where the limit is {MOST_ENTRIES:,}. {remedy}"
        )


def require_size(*, rows: int = 0, moments: int = 0, free: int = 0, parameters: int = 0, restrictions: int = 0) -> None:
    """Refuse a problem that is past a limit. Give the sizes that are known so far; ``parameters`` counts fixed ones."""
    _require_at_most(parameters, MOST_PARAMETERS, "parameters", "Pass large constant arrays with the data.")
    _require_at_most(free, MOST_FREE_PARAMETERS, "free parameters", "Name some in `fixed`, or use a smaller model.")
    _require_at_most(
        moments,
        MOST_MOMENTS,
        "moments",
        "Use fewer. Moments have one row per period: check that they are not transposed, and that no (n,) array was "
        "broadcast against an (n, 1) one.",
    )
    require_entries("The moment matrix", (rows, moments), "Use fewer rows or moments.")
    require_entries("The rows' derivatives", (rows, free), "Use fewer rows or free parameters.")
    require_entries(
        "The Jacobians with each restriction left out",
        (restrictions, moments, free),
        "Use fewer restrictions or free parameters.",
    )
