"""The calibration with the least dark matter that meets its targets and that the baseline data do not reject."""

from collections.abc import Mapping
from typing import Any, NoReturn

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.calibration.search import Stop, refusals_near, search
from darkmatter_jax.calibration.space import CalibrationSpace, Frame, named_prices
from darkmatter_jax.economies.economy import Economy
from darkmatter_jax.hypothesis import HypothesisTest
from darkmatter_jax.inference.moment_tests import s_test
from darkmatter_jax.inputs.checks import listing, require, require_level, suggests_keywords
from darkmatter_jax.inputs.parameters import flatten
from darkmatter_jax.measure.feature import Feature
from darkmatter_jax.measure.fragility import fragility
from darkmatter_jax.measure.result import Fragility
from darkmatter_jax.moments.simulated import SimulatedModel
from darkmatter_jax.report import Printable, Report, Table, number
from darkmatter_jax.status import EstimationError, is_traced

# A miss this small, in steps of the search, is within reach of the constrained search that follows.
_WITHIN_REACH = 1e-4
_ON_THE_EDGE = 1e-6
# The confidence set at this level is a small neighbourhood of the estimates.
_INNER_LEVEL = 1e-4


class LeastFragile(Printable):
    """A calibration that is less fragile than any near it that meets the same conditions.

    Attributes:
        economy: The economy at that calibration.
        fragility: Its population fragility.
        baseline_test: The test of its baseline on the data.
        start, start_fragility: The economy that the search began from, and its fragility.
        prices, targets: The targeted prices, as reached and as asked for.
        level: The calibration lies in the baseline's confidence set at this level.
        varied: The parameters that were free to move.
        on_bounds: Those that ended on a bound.
    """

    economy: Economy
    fragility: Fragility
    baseline_test: HypothesisTest
    start: Economy
    start_fragility: Fragility
    prices: dict[str, Array]
    targets: dict[str, float]
    level: float = eqx.field(static=True)
    varied: tuple[str, ...] = eqx.field(static=True)
    on_bounds: tuple[str, ...] = eqx.field(static=True)

    @property
    def params(self) -> dict[str, Any]:
        """Every parameter of the calibration."""
        return self.economy.params

    def _scalar(self) -> Array:
        return self.fragility.status

    def report(self) -> Report:
        (layout, before), (_, after) = flatten(self.start.params), flatten(self.params)
        rows: list[list[Any]] = [
            # Enough digits to show the move, or the distance from 1 of a persistence.
            [name, *(number(value, min(abs(new - old), abs(1 - value))) for value in (old, new))]
            for name, old, new in zip(layout.names, before, after, strict=True)
            if name in self.varied
        ]
        prices = named_prices(self.start)
        rows += [[f"{name} (target)", prices[name], value] for name, value in self.prices.items()]
        rows.append(["worst case", self.start_fragility.worst_case, self.fragility.worst_case])
        if self.fragility.monte_carlo_error:
            errors = self.start_fragility.monte_carlo_error, self.fragility.monte_carlo_error
            rows.append(["its Monte Carlo error", *errors])
        pvalue = float(self.baseline_test.pvalue)
        edge = "on the edge of" if pvalue < (1 - self.level) * (1 + _ON_THE_EDGE) else "inside"
        note = (
            f"This lies {edge} the baseline's {100 * self.level:g}% confidence set ({self.baseline_test.name} test, "
            f"p = {pvalue:.3g}). It is a local minimum, so try other starts too."
        )
        note += f" On a bound: {', '.join(self.on_bounds)}." if self.on_bounds else ""
        return Report("Least fragile calibration", [Table(["", "start", "least fragile"], rows), note])


def _fail(space: CalibrationSpace, stop: Stop, message: str) -> NoReturn:
    """Raise, with the last parameters as the partial result. They are no answer, so they get no report."""
    values = dict(zip(space.names, stop.frame.origin.tolist(), strict=True))
    where = ", ".join(f"{name} = {value:.6g}" for name, value in values.items())
    refusals = refusals_near(space, stop.frame)
    beyond = f" Calibrations just beyond it are refused: {refusals}" if refusals else ""
    raise EstimationError(f"{message} The search ended at {where}.{beyond}", values)


def _missed(stop: Stop) -> list[str]:
    return [name for name, miss in stop.misses.items() if not abs(miss) < _WITHIN_REACH]


def _explain_misses(space: CalibrationSpace, accepted: Frame, joint: Stop) -> NoReturn:
    """Name the targets that are out of reach. A compromise misses every one a little, so each is tried alone."""
    missed = _missed(joint)
    alone = {name: joint if len(space.targets) == 1 else search(space, accepted, nearest=[name]) for name in missed}
    blamed = {name: stop for name, stop in alone.items() if name in _missed(stop)}
    misses = "; ".join(
        f"{name!r} came no nearer to {space.targets[name]:.6g} than "
        f"{named_prices(space.economy_at(stop.frame.origin))[name]:.6g}"
        for name, stop in (blamed or dict.fromkeys(missed, joint)).items()
    )
    subject = f"the target {listing(blamed)}" if blamed else f"the targets {listing(missed)} together"
    last = next(iter(blamed.values()), joint)
    _fail(
        space,
        last,
        f"No calibration was found that meets {subject} and that the baseline data accept: {misses}. Targets are per "
        "period and not in percent. Relax them, vary more parameters, or widen the bounds."
        + ("" if last.converged else " The search stalled, so another start may come nearer."),
    )


def _minimum(space: CalibrationSpace) -> Frame:
    """Reach the baseline's confidence set, then the targets, then the minimum; or say which step failed."""
    accepted = search(space, space.first_frame, nearest=[])
    if not accepted.feasible:
        _fail(
            space,
            accepted,
            "The baseline data reject every calibration that the search reached, whatever the targets. Start nearer "
            "the baseline's estimates, vary more parameters, or widen the bounds.",
        )
    names = list(space.targets)
    joint = search(space, accepted.frame, nearest=names)
    if _missed(joint):
        # The near edge of the set can lie in a weakly identified corner, with no way to the targets.
        accepted = search(space, accepted.frame, nearest=[], level=_INNER_LEVEL)
        joint = search(space, accepted.frame, nearest=names)
    if _missed(joint):
        _explain_misses(space, accepted.frame, joint)
    least = search(space, joint.frame)
    if not least.converged:
        _fail(
            space,
            least,
            "The search for the least fragile calibration did not converge. Fragility may keep falling towards the "
            "edge of the valid calibrations, or without end. Hold it back with `bounds`, or with a further target such "
            "as a price-dividend ratio.",
        )
    return least.frame


@suggests_keywords
def least_fragile(
    economy: Economy,
    targets: Mapping[str, Any],
    data: Any,
    *,
    vary: Any = None,
    bounds: Mapping[str, Any] | None = None,
    level: float = 0.95,
    feature: Feature | None = None,
    simulation: Mapping[str, Any] | None = None,
    model: SimulatedModel | None = None,
) -> LeastFragile:
    """Find the calibration with the least dark matter that meets the targets and that the data do not reject.

    The search is local, and follows the gradient of the population's worst case. It raises ``EstimationError`` if
    it cannot meet a target, which it names, or if it does not converge.

    Args:
        economy: Where to start. It need not meet the targets nor pass the test.
        targets: Values for fields of ``economy.prices()``, in its units, such as ``{"equity_premium": 0.06}``.
        data: The sample on which ``economy.baseline_test`` must not reject. It needs no prices.
        vary: The parameters that may move, by default θ. The data do not restrain any others, so bound those.
        bounds: ``(low, high)`` for any varied parameter, with None for no bound.
        level: The calibration must lie in the baseline's confidence set at this level.
        feature: A function of the parameters, to minimise the fragility of its value in place of all of θ.
        simulation: Options for ``economy.fragility`` if it simulates, such as ``{"paths": 8}``.
        model: A ``SimulatedModel`` of the economy's parameters, such as ``economy.annual_model()``. Its measure on
            ``data``, and the S test of its baseline, then take the place of the economy's own.

    Returns:
        The calibration that was found, beside the one from which the search began.
    """
    if not isinstance(economy, Economy):
        raise TypeError(f"`economy` must be a dm.models.Economy, but is a {type(economy).__name__}.")
    if is_traced(economy, targets, data, bounds, level, jnp.zeros(())):
        raise TypeError("least_fragile steers its search from Python, so it cannot run under jit, vmap, grad or sweep.")

    if not isinstance(model, SimulatedModel | None):
        raise TypeError(f"`model` must be a dm.SimulatedModel, but is a {type(model).__name__}.")
    require(model is None or not simulation, "`simulation` does not apply to a `model`. Give the model its `samples`.")

    def measure(economy: Economy) -> Fragility:
        if model is None:
            return economy.fragility(feature, **simulation or {})
        return fragility(model, economy.checked_params, data, feature=feature)

    def baseline_test(economy: Economy) -> HypothesisTest:
        if model is None:
            return economy.baseline_test(data)
        return s_test(model.baseline_alone, economy.checked_params, data)

    space = CalibrationSpace(
        economy, targets, data, vary, bounds or {}, float(require_level(level)), measure, baseline_test
    )
    unclipped, steps, _, measured = _minimum(space)
    values = np.clip(unclipped, space.low, space.high)
    found = space.economy_at(values)
    at_bound = np.minimum(unclipped - space.low, space.high - unclipped) < _ON_THE_EDGE * steps
    prices = named_prices(found)
    return LeastFragile(
        economy=found,
        fragility=measured if measured is not None and (values == unclipped).all() else measure(found),
        baseline_test=baseline_test(found),
        start=economy,
        start_fragility=space.start,
        prices={name: prices[name] for name in space.targets},
        targets=space.targets,
        level=space.level,
        varied=space.names,
        on_bounds=tuple(name for name, on in zip(space.names, at_bound, strict=True) if on),
    )
