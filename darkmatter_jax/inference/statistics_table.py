"""Not yet built."""


class StatisticsTable:
    """Not yet built."""


def statistics_table() -> None:
    """Not yet built."""
    raise NotImplementedError
