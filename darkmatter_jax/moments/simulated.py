"""Not yet built."""


class SimulatedModel:
    """Not yet built."""
