"""``jax.jit`` for this package's cores, with the compiler options that suit them."""

import contextlib
import contextvars
import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import jax
from jax.extend.core import JaxprEqn, get_opaque_trace_state

from darkmatter_jax.runtime.progress import notice

_WIDE = {"xla_cpu_prefer_vector_width": 512}
# When host threads already fill the cores, XLA's splitting of each operation among them only adds waiting.
_ONE_CORE = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner", "xla_cpu_multi_thread_eigen": False}
_OUTSIDE_TRANSFORMATIONS = get_opaque_trace_state()
# JAX reuses its trace of a loop body, a branch or a jitted function only while this context has the same value.
_epoch = jax.make_user_context(0)
_epochs = itertools.count(1)
_evaluating_now = jax.ensure_compile_time_eval
_MARK = "darkmatter_self_contained"
# What to close when the present direct call returns. Only its trace knows whether it has to compile.
_until_return: contextvars.ContextVar[contextlib.ExitStack | None] = contextvars.ContextVar("exits", default=None)


def is_direct() -> bool:
    """Whether the caller is outside every ``jit``, ``vmap`` and ``grad``."""
    return get_opaque_trace_state() == _OUTSIDE_TRANSFORMATIONS


@contextlib.contextmanager
def _evaluating_in_no_epoch() -> Iterator[None]:
    with _evaluating_now(), _epoch(0):
        yield


@contextlib.contextmanager
def forgetting_traces() -> Iterator[None]:
    """Make JAX trace every function anew, and so see the present value of each global.

    A new epoch also forgets compiled code. Equinox evaluates small constants while it traces, and each would compile
    again on every call. JAX has no hook there, so its function for doing that is swapped while the context lasts.
    """
    previous = jax.ensure_compile_time_eval
    jax.ensure_compile_time_eval = _evaluating_in_no_epoch
    try:
        with _epoch(next(_epochs)):
            yield
    finally:
        jax.ensure_compile_time_eval = previous


@contextlib.contextmanager
def self_contained() -> Iterator[None]:
    """Mark the steps traced here as reading no global, so that an earlier trace of them is as good as a new one."""
    with jax.named_scope(_MARK), _epoch(0):
        yield


def is_self_contained(equation: JaxprEqn) -> bool:
    """Whether this step was traced under ``self_contained``."""
    return _MARK in str(equation.source_info.name_stack)


def mapped_regions() -> int:
    """How many memory regions this process has mapped, or 0 on a system that does not list them."""
    listed = Path("/proc/self/maps")
    return listed.read_bytes().count(b"\n") if listed.exists() else 0


class _Kept:
    """The compiled cores. Each program maps hundreds of memory regions, and Linux kills a process at 65,530 of them."""

    most_regions = 40_000
    programs_between_looks = 8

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


def compiled[Core: Callable[..., Any]](
    function: Core, *, static: int | tuple[int, ...] = (), one_core: bool = False
) -> Core:
    """Jit a function that reads nothing but its arguments.

    Options can be given only to the outermost ``jit``, so under a caller's transformation there are none.
    The result's ``lower`` is that of the outermost.
    """
    nested = jax.jit(function, static_argnums=static)

    @functools.wraps(function)
    def counted(*arguments: Any) -> Any:
        _kept.new_programs += 1
        if exits := _until_return.get():
            exits.enter_context(notice("Compiling for a new model or shape. Later calls are quick."))
        return function(*arguments)

    options = _WIDE | (_ONE_CORE if one_core else {})
    outermost = jax.jit(counted, static_argnums=static, compiler_options=options)
    _kept.cores += nested, outermost

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if not is_direct():
            with self_contained():
                return nested(*arguments)
        _kept.make_room()
        with contextlib.ExitStack() as exits, _until_return.set(exits):
            return outermost(*arguments)

    call.lower = outermost.lower  # pyright: ignore[reportAttributeAccessIssue]
    return cast(Core, call)


def compiled_with_static[Core: Callable[..., Any]](*positions: int) -> Callable[[Core], Core]:
    """The decorator ``compiled``, for a function whose arguments at these positions set shapes or options."""
    return functools.partial(compiled, static=positions)
