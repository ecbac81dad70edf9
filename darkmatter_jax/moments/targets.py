"""Not yet built."""


class Targets:
    """Not yet built."""
