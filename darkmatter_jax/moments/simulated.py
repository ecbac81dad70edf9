"""A model as a simulator and a list of statistics."""

import collections
import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from darkmatter_jax.covariance import Covariance
from darkmatter_jax.inputs.advice import call_with_advice
from darkmatter_jax.inputs.checks import listing, require, require_count, require_key, suggests_keywords
from darkmatter_jax.inputs.data import Sample
from darkmatter_jax.inputs.parameters import Layout, Params, Values, element_names
from darkmatter_jax.inputs.size import require_entries, require_size
from darkmatter_jax.moments.ensemble import GROUPS
from darkmatter_jax.moments.model import as_blocks
from darkmatter_jax.moments.roles import Signature
from darkmatter_jax.moments.simulation import Simulation
from darkmatter_jax.moments.simulator import FIRST_PARAMETER, Simulator, rough_parameters
from darkmatter_jax.moments.source import Parametrised, Source, SourceModel
from darkmatter_jax.moments.targets import Targets
from darkmatter_jax.runtime.compilation import compiled
from darkmatter_jax.runtime.fingerprints import Feature
from darkmatter_jax.runtime.jaxprs import needed_variables
from darkmatter_jax.runtime.pytrees import content
from darkmatter_jax.runtime.randomness import USE_THE_KEY, hold_same_numbers
from darkmatter_jax.runtime.tracing import Program, trace
from darkmatter_jax.shapes import Mean
from darkmatter_jax.status import is_traced, nan_unless

Statistics = Callable[[Any], Any]
"""``statistics(sample)``: a dict of named numbers or arrays."""

SAMPLES = 8192
_FEWEST_SAMPLES = 4
_MOST_SAMPLES = 10**9
# Not a seed that a user would give to the data.
_SEED = 2_718_281_828
_repeatable: collections.deque[int] = collections.deque(maxlen=16)


class Names(NamedTuple):
    """The names of a model's statistics, by role."""

    baseline: tuple[str, ...]
    restrictions: tuple[str, ...]
    shown: tuple[str, ...]

    @property
    def used(self) -> tuple[str, ...]:
        return self.baseline + self.restrictions

    @property
    def all(self) -> tuple[str, ...]:
        return self.used + self.shown


def no_statistics(sample: Any) -> dict[str, Array]:
    """The restrictions of a baseline alone."""
    return {}


class SimulatedModel(SourceModel):
    """A model given by its simulator and by statistics of a sample, such as deviations, autocorrelations and R²s.

    It goes wherever a ``Model`` does, apart from methods that reweight rows. Its moments are the data's statistics less
    their mean over simulated samples of the same length, and their covariance comes from those samples too.

    Args:
        simulate: ``simulate(key, params, n)`` returns one sample of n periods, laid out like the data.
        baseline: A function from one sample to a dict of the statistics of the fundamentals.
        restrictions: The same for the statistics of prices.
        nuisance: Unknown parameters that only the prices depend on.
        fixed: Parameters that are taken as known: their names, or a dict from names to values.
        samples: How many samples to simulate. The Monte Carlo error falls with the square root of this.
        key: The JAX random key of the shocks, which are the same at all parameter values.
        note: A sentence for every result to print.

    Example:
        >>> import jax
        >>> def simulate(key, p, n):
        ...     shocks = jax.random.normal(key, (2, n))
        ...     return {"x": p["theta"] + shocks[0], "y": 2 * p["theta"] + shocks[1]}
        >>> model = dm.SimulatedModel(simulate, lambda d: {"x": d["x"].mean()}, lambda d: {"y": d["y"].mean()})
        >>> targets = dm.Targets({"x": 0.3, "y": 0.6}, rows=100)
        >>> round(float(dm.fragility(model, {"theta": 0.3}, targets).worst_case))
        5
    """

    simulate: Callable[[Array, Params, int], Any] = eqx.field(static=True)
    samples: int = eqx.field(static=True)
    key: Array | None
    note: str = eqx.field(static=True)
    set_aside: Statistics = eqx.field(static=True)  # statistics that are only shown, and that targets may hold

    @suggests_keywords
    def __init__(
        self,
        simulate: Callable[[Array, Params, int], Any],
        baseline: Statistics,
        restrictions: Statistics,
        nuisance: Any = (),
        fixed: Any = (),
        *,
        samples: int = SAMPLES,
        key: Array | None = None,
        note: str = "",
    ) -> None:
        given = {"simulate": simulate, "baseline": baseline, "restrictions": restrictions}
        for name, function in given.items():
            if not callable(function):
                arguments = "(key, params, n)" if name == "simulate" else "one sample"
                raise TypeError(f"`{name}` must be a function of {arguments}, but is a {type(function).__name__}.")
        super().__init__(baseline, restrictions, nuisance, fixed)  # pyright: ignore
        self.simulate = simulate
        self.samples = require_count("samples", samples, _FEWEST_SAMPLES)
        require(self.samples <= _MOST_SAMPLES, f"`samples` can be at most {_MOST_SAMPLES:,}.")
        self.key = None if key is None else require_key(key)
        self.note = note
        self.set_aside = no_statistics

    def _changed(self, **fields: Any) -> Self:
        changed = copy.copy(self)
        vars(changed).update(fields)
        return changed

    def showing(self, statistics: Statistics) -> Self:
        """The same model, with further statistics that ``statistics_table`` shows and that nothing else uses."""
        return self._changed(set_aside=_joined(self.set_aside, statistics))

    @property
    def baseline_alone(self) -> Self:
        return self._changed(restrictions=no_statistics).showing(self.restrictions)  # pyright: ignore

    def parts(self, params: Params, data: Any) -> Any:
        raise TypeError("A SimulatedModel has no moments with one row per period. See dm.statistics_table.")

    def _statistics(self, sample: Any, with_shown: bool) -> tuple[list[Array], Names]:
        functions: dict[str, Any] = {"baseline": self.baseline, "restrictions": self.restrictions}
        parts = [_named(function, sample, title) for title, function in functions.items()]
        parts.append(_named(self.set_aside, sample, "shown") if with_shown else {})
        require_size(moments=sum(block.size for part in parts for block in part.values()))
        names = Names(*map(_names, parts))
        require(bool(names.baseline), "The baseline function returned no statistics. Return at least one.")
        twice = [name for name, count in collections.Counter(names.all).items() if count > 1]
        require(not twice, f"The baseline and the restrictions both have a statistic {listing(twice)}. Rename one.")
        return [block for part in parts for block in part.values()], names

    def observe(self, data: Any, layout: Layout, *, with_shown: bool = False) -> tuple[Targets, Sample]:
        """The data's statistics. Their ``rows`` is the length of the longest column that they read."""
        if isinstance(data, Targets):
            return data, Sample({})
        sample = Sample(data)
        require(
            sample.rows > 1, "The data needs columns of two or more rows. For a table of statistics, give dm.Targets."
        )
        described = []

        def statistics(_: list[Array], arrays: list[Array]) -> list[Array]:
            blocks, names = self._statistics(sample.assemble(arrays), with_shown)
            described.append(names)
            return blocks

        def traced() -> Program:
            return trace(statistics, [], sample.shapes, sample.load, differentiable=False)

        program = call_with_advice(traced, layout, sample)
        require(bool(sample.loaded), "The statistics do not read the data. For a table of values, give dm.Targets.")
        rows = max(len(column) if column.ndim else 1 for column in sample.loaded.values())
        is_finite = sample.require_finite(lambda *_: True)
        values = _evaluate(program) if is_finite is None else nan_unless(is_finite, _evaluate(program))
        names = described[-1]
        if is_traced(values):
            return Targets(dict(zip(names.all, values, strict=True)), rows), sample
        found = {name: value for name, value in zip(names.all, np.asarray(values), strict=True) if np.isfinite(value)}
        broken = [name for name in names.used if name not in found]
        require(not broken, f"The statistics {listing(broken)} are not finite in the data. Drop or redefine them.")
        return Targets(found, rows), sample

    def trace(self, signature: Signature, rows: int, *, with_shown: bool = False) -> tuple[Simulator, Names]:
        """Trace the simulator and the statistics as they are now, for samples of this length."""
        layout = signature.layout
        key = jax.random.key(_SEED) if self.key is None else self.key
        bits = jax.random.key_data(key)
        kind = jax.random.key_impl(key)
        described = []

        def statistics(arguments: list[Array], _: list[Array]) -> list[Array]:
            own_key = jax.random.fold_in(jax.random.wrap_key_data(arguments[1], impl=kind), arguments[0])
            drawn = self.simulate(own_key, layout.structure(arguments[FIRST_PARAMETER:]), rows)
            sample = jax.tree.map(lambda column: lax.optimization_barrier(jnp.asarray(column, float)), drawn)
            blocks, names = self._statistics(sample, with_shown)
            # Steps that nothing reads would still tell this program from one without them, and compile it again.
            shown = jax.eval_shape(lambda: collections.OrderedDict(_named(self.set_aside, sample, "shown")))
            described.append(names._replace(shown=_names(shown)))
            return blocks

        def traced(*, differentiable: bool) -> Program:
            shapes = [jax.ShapeDtypeStruct((), np.uint32), jax.ShapeDtypeStruct(bits.shape, bits.dtype), *layout.shapes]
            return call_with_advice(lambda: trace(statistics, shapes, differentiable=differentiable), layout)

        first = traced(differentiable=False)
        rough, jumping = rough_parameters(first.code, len(first.scalars), layout)
        features = first.code.key.features
        if not features.isdisjoint({Feature.REVERSE_RULE, Feature.CALLBACK}):
            rough = frozenset(range(len(layout.names)))
        # Differences need no derivative rules, but a solver's check must still give NaN and not raise.
        may_raise = Feature.CHECK in features and Feature.REVERSE_RULE not in features
        by_autodiff = rough.isdisjoint(signature.free or rough)
        needs_rules = may_raise or (by_autodiff and not features.isdisjoint({Feature.FORWARD_RULE, Feature.OPEN_LOOP}))
        # A second trace shows up numbers from another generator. An earlier call's trace serves as well.
        digest = _digest(first)
        program = traced(differentiable=needs_rules) if needs_rules or digest not in _repeatable else first
        jaxpr = program.code.jaxpr
        require(
            jaxpr.invars[0] in needed_variables(jaxpr, jaxpr.outvars) and hold_same_numbers(first, program),
            f"The simulated samples would repeat the same shocks. {USE_THE_KEY}",
        )
        if digest is not None:
            _repeatable.append(digest)
        return Simulator(program, bits, layout, signature.free, rough, jumping), described[-1]

    def source(
        self, signature: Signature, values: Values, data: Any, covariance: Covariance | None
    ) -> tuple[Source, Sample]:
        require(
            covariance is None,
            "A SimulatedModel has no moments with one row per period, so only dm.gmm fits it, and it takes no "
            "`covariance`. That comes from the simulated samples, or from dm.Targets(cov=...).",
        )
        targets, sample = self.observe(data, signature.layout)
        simulator, names = self.trace(signature, targets.rows)
        moments = Parametrised(signature.with_moments(names.used, len(names.baseline), targets.rows), values)
        simulation = Simulation(moments, simulator, *targets.in_order(names.used, names.shown), self.samples, self.note)
        size = len(names.used)
        require_entries("The groups' covariances", (GROUPS, size, size), "Use fewer statistics.")
        require(
            simulation.given is not None or self.samples > size + 2,
            f"{self.samples} samples cannot show the covariance of {size} statistics. Raise `samples`.",
        )
        # A direct call simulates now, outside compiled code, where it can use every core and show progress.
        return simulation if values.ndim > 1 else simulation.tangent(values), sample


def _digest(program: Program) -> int | None:
    return None if is_traced(program) else hash((program.code, *map(content, jax.tree.leaves(program))))


def _joined(first: Statistics, second: Statistics) -> Statistics:
    return lambda sample: _named(first, sample, "restrictions") | _named(second, sample, "restrictions")


def _named(statistics: Statistics, sample: Any, title: str) -> dict[Any, Array]:
    blocks = as_blocks(statistics(sample), title)
    for name, block in blocks.items():
        if block is None or isinstance(block, Mapping | str) or jnp.iscomplexobj(jnp.asarray(block)):
            raise TypeError(f"Statistic {name!r} is a {type(block).__name__}. Return a dict of real numbers.")
    return {name: jnp.asarray(block, float) for name, block in blocks.items()}


def by_element(statistics: Statistics, sample: Any) -> dict[str, Array]:
    """A sample's statistics, with each element of an array under a name of its own."""
    blocks = _named(statistics, sample, "statistics")
    values = [value for block in blocks.values() for value in (block.ravel() if block.ndim else [block])]
    return dict(zip(_names(blocks), values, strict=True))


def _names(blocks: Mapping[Any, Any]) -> tuple[str, ...]:
    return tuple(element for name, block in blocks.items() for element in element_names(name, block.shape))


@compiled
def _evaluate(program: Program) -> Mean:
    return jnp.concatenate([jnp.ravel(block) for block in program([])])
