"""``jax.jit`` for this package's cores, with the compiler options that suit them."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import jax
from jax.extend.core import get_opaque_trace_state

Core = TypeVar("Core", bound=Callable[..., Any])

_WIDE = {"xla_cpu_prefer_vector_width": 512}
# The older code generator compiles a third sooner, though a batch then runs more slowly. Later versions of JAX lack it.
_QUICK = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
# When host threads already fill the cores, XLA's splitting of each operation among them only adds waiting.
_ONE_CORE = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner", "xla_cpu_multi_thread_eigen": False}
_OUTSIDE_TRANSFORMATIONS = get_opaque_trace_state()
CORES: set[tuple[str, str]] = set()
"""The file and name of each compiled function. The tracer may trust what JAX remembers of these."""


def mapped_regions() -> int:
    """How many memory regions this process has mapped, or 0 on a system that does not list them."""
    listed = Path("/proc/self/maps")
    return listed.read_bytes().count(b"\n") if listed.exists() else 0


class _Kept:
    """The compiled cores. Each program maps hundreds of memory regions, and Linux kills a process at 65,530 of them."""

    most_regions, programs_between_looks = 40_000, 8

    def __init__(self) -> None:
        self.cores: list[Any] = []
        self.new_programs = 0

    def make_room(self) -> None:
        """Forget them all if the process is nearing that limit, as a loop over samples of every length would."""
        if self.new_programs >= self.programs_between_looks:
            self.new_programs = 0
            if mapped_regions() > self.most_regions:
                for core in self.cores:
                    core.clear_cache()


_kept = _Kept()


def compiled(function: Core, *, static: int | tuple[int, ...] = (), one_core: bool = False) -> Core:
    """Jit a function that reads nothing but its arguments.

    Options can be given only to the outermost ``jit``, so under a caller's transformation there are none.
    """
    CORES.add((function.__code__.co_filename, function.__name__))
    nested = jax.jit(function, static_argnums=static)

    @functools.wraps(function)
    def counted(*arguments: Any) -> Any:
        _kept.new_programs += 1
        return function(*arguments)

    outermost = jax.jit(counted, static_argnums=static, compiler_options=_WIDE | (_ONE_CORE if one_core else _QUICK))
    _kept.cores += nested, outermost

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if get_opaque_trace_state() != _OUTSIDE_TRANSFORMATIONS:
            return nested(*arguments)
        _kept.make_room()
        return outermost(*arguments)

    return cast(Core, call)


def compiled_with_static(*positions: int) -> Callable[[Core], Core]:
    """The decorator ``compiled``, for a function whose arguments at these positions set shapes or options."""
    return functools.partial(compiled, static=positions)
