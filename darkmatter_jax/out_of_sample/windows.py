"""Not yet built."""


class Windows:
    """Not yet built."""


def windows() -> None:
    """Not yet built."""
    raise NotImplementedError
