"""Not yet built."""


class Holdout:
    """Not yet built."""


def holdout() -> None:
    """Not yet built."""
    raise NotImplementedError
