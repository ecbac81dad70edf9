"""What a benchmark case is. The modules in cases/ hold the cases themselves."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

REFERENCE = "reference"
MAIN_SIZES = ("small", "usual", "large")
_USUAL_TARGET = 2.0
USUAL_CALL = {"usual": ("direct",)}


class Absent(Exception):
    """A peer cannot run on this machine. A failed import means the same."""


class Timed(NamedTuple):
    """What a peer returns if it times itself, as one in another process must."""

    seconds: float
    answer: Any


@dataclass(frozen=True)
class Case:
    """One piece of work, done by us and by each peer.

    Attributes:
        name: ``feature`` or ``feature/variant``.
        sizes: The keywords of ``data`` for each size. ``large`` is ten times ``usual``.
        data: From a NumPy generator and a size to a pytree. Its arrays are traced and its other leaves are static.
        ours: From the data to the answer, any pytree of arrays. ``jit`` drops work that is not returned.
        peers: Functions like ``ours``, by name. Each imports its package when called, so that it can be absent.
        truth: From the data to a known digest, for a case that no peer checks.
        digest: From an answer to what is compared, such as the quantiles of random draws. It is not timed.
        tolerance: The error allowed in each array, relative to its largest element; or a function of the data.
        looser: The tolerances of peers that stop early or simulate, by name.
        work: From an answer to how many of ``unit`` it is worth. Speeds are compared as work a second.
        interfaces: Those that apply, from ``interfaces.INTERFACES``.
        lanes: The most problems under ``vmap``, a power of two. A sweep runs the square of this.
        batched: Whether the data is a batch already, for ``vmap`` and ``sweep`` to run along.
        targets: The least ratio of speeds, by size or by (size, interface). It is 2 at the usual size unless given.
    """

    name: str
    sizes: Mapping[str, Mapping[str, int]]
    data: Callable
    ours: Callable
    peers: Mapping[str, Callable] = field(default_factory=dict)
    truth: Callable | None = None
    digest: Callable = lambda answer: answer
    tolerance: float | Callable = 1e-7
    looser: Mapping[str, float | Callable] = field(default_factory=dict)
    work: Callable = lambda answer: 1
    unit: str = "calls"
    interfaces: tuple[str, ...] = ("direct", "jit", "vmap", "sweep")
    lanes: int = 64
    batched: bool = False
    targets: Mapping[Any, float | None] = field(default_factory=dict)
    quick: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    def rows(self):
        """Each (size, interface) to measure. Only the main sizes are batched, since the others can be vast."""
        return [
            (size, interface)
            for size in self.sizes
            for interface in self.interfaces
            if size in MAIN_SIZES or interface not in ("vmap", "sweep")
        ]

    def target(self, size, interface):
        return self.targets.get((size, interface), self.targets.get(size, _USUAL_TARGET if size == "usual" else None))

    def tolerance_for(self, peer, data):
        tolerance = self.looser.get(peer, self.tolerance)
        return tolerance(data) if callable(tolerance) else tolerance


def tenfold(dimension, small, usual, **shared):
    """The three main sizes, which differ in one dimension."""
    return {size: {dimension: n, **shared} for size, n in zip(MAIN_SIZES, (small, usual, 10 * usual), strict=True)}
