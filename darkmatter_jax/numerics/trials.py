"""One turn of the search for a minimum: judge a trial point, and then stop or plan the next."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from darkmatter_jax.numerics.edges import Box, Drift, Passage
from darkmatter_jax.numerics.kinks import Bundle
from darkmatter_jax.numerics.newton import ROUNDING, SEARCHING, SUFFICIENT_DECREASE
from darkmatter_jax.numerics.optimality import TOLERANCE, Local, Reading, read
from darkmatter_jax.numerics.trust_region import Region, within_bounds
from darkmatter_jax.shapes import Code, Flag, ParameterMask, Point, Scalar
from darkmatter_jax.status import Status, first_failure

_MOST_EVALUATIONS = 1500
_LONGEST_GROWTH = 300


class _Plan(NamedTuple):
    """The next step."""

    step: Point
    gradient: Point  # at a kink, a mean of the gradients on its sides
    depth: Scalar  # how far below the objective the tangent plane of that mean passes
    bundle: Bundle


class Search(NamedTuple):
    """A search between two trials."""

    here: Reading
    plan: _Plan
    region: Region
    box: Box
    drift: Drift
    contradictions: Array  # how many trials near an edge have lately contradicted the derivatives
    wary: Array  # for how many more trials a kink may be rounding error in disguise
    noisy: ParameterMask  # the parameters whose derivatives are rounding error
    afresh: Flag  # whether the next trial is the point itself
    probing: Flag  # whether it only tests the derivatives
    evaluations: Array
    status: Code


def choose[Tree](condition: Flag, chosen: Tree, otherwise: Tree) -> Tree:
    """One of two pytrees."""
    # A branch compiles to no code, where a selection would compile a kernel for each leaf.
    return lax.cond(condition, lambda: chosen, lambda: otherwise)


def _plan(here: Reading, region: Region, box: Box, bundle: Bundle, has_scores: bool) -> _Plan:
    def restrict(state: tuple[_Plan, Flag]) -> tuple[_Plan, Flag]:
        root = region.damped_root(here)
        weighted, gradient, depth = bundle.balanced(root) if has_scores else (bundle, here.gradient, jnp.zeros(()))
        return _Plan(-root @ (gradient @ root), gradient, depth, weighted), jnp.array(False)

    plan = _Plan(here.step, here.gradient, jnp.zeros(()), bundle._replace(weights=jnp.zeros(len(bundle.weights))))
    is_cut = here.sliding & (region.radius < jnp.inf)
    if has_scores:
        is_cut |= bundle.change(here.step) > here.gradient @ here.step
    is_needed = is_cut | ((region.length(here.step) > region.radius) & ~here.saddle & region.bends)
    # Unlike a branch, a loop of one turn or none is skipped by a batch in which no lane needs it.
    plan, _ = lax.while_loop(lambda state: state[1], restrict, (plan, is_needed))

    step = jnp.where(here.held, jnp.where(box.touches(here.point), 0, 0.9 * box.offset(here.point)), plan.step)
    step *= jnp.where(is_cut, 1, jnp.fmin(1, 1.1 * region.radius / region.length(step)))
    forward = within_bounds(step, here.point, box.low, box.high)
    backward = within_bounds(-step, here.point, box.low, box.high)
    # A saddle can be left on either side, so take the one that the bounds allow.
    turns = here.saddle & (jnp.sum(forward != 0) < jnp.sum(backward != 0))
    return plan._replace(step=jnp.where(turns, backward, forward))


def _rests_on_kink(here: Reading, plan: _Plan) -> Flag:
    balanced = jnp.abs(plan.gradient) <= TOLERANCE / 10 * here.scatter
    released = plan.gradient * here.gradient < 0
    touching = plan.depth <= ROUNDING * (jnp.abs(here.value) + jnp.abs(here.gradient) @ jnp.abs(here.point))
    return (plan.bundle.weights[1:] > 0).any() & touching & jnp.all(jnp.where(here.held, ~released, balanced))


def next_point(search: Search) -> Point:
    """Where the objective is wanted next."""
    return jnp.clip(search.here.point + jnp.where(search.afresh, 0, search.plan.step), search.box.low, search.box.high)


def _try(search: Search, trial: Reading, has_scores: bool) -> Search:
    """Accept or reject a trial, and learn from it."""
    last, plan, region, box, drift = search[:5]
    passage = Passage.between(last, trial)
    is_step = ~search.afresh & ~search.probing
    # Only a likelihood is searched along kinks. The planes take long to compile, and moments seldom need them.
    kinked = is_step & passage.kinked & has_scores
    at_edge = (drift.running & drift.moving(last)) | box.arriving(last.point, drift.deviation)
    at_edge &= trial.point != last.point
    contradicted = is_step & passage.rough & at_edge.any()
    # A leap onto a plateau would lose a parameter for good, but a bound may rightly switch one off.
    landed = jnp.any(box.touches(trial.point) & ~box.touches(last.point))
    evaporated = ~landed & jnp.any(trial.scale < 1e-3 * last.scale)
    broken = jnp.isnan(trial.value) | (landed & is_step & jnp.any((trial.scale > 1e3 * last.scale) & (last.scale > 0)))

    slope = plan.gradient @ plan.step - plan.depth
    promised = -slope - jnp.minimum(plan.step @ last.model @ plan.step, -slope) / 2
    # So close to a minimum, rounding error in the objective can outweigh the decrease.
    slack = ROUNDING * jnp.abs(last.value) + jnp.where(last.is_within(1e-3) & ~last.saddle, 100 * jnp.abs(slope), 0)
    agreement = (last.value - trial.value + jnp.where(kinked | (plan.depth > 0), 0, slack)) / promised
    # Moments may jump, but a likelihood that gains far more than its slopes allow has met rounding error.
    too_good = has_scores & passage.rough & (agreement > 2) & ~last.is_within(1e-3)
    suspect = contradicted | evaporated | broken | too_good
    accepted = search.afresh | (is_step & (agreement >= SUFFICIENT_DECREASE) & ~suspect)
    here = choose(accepted, trial, last)
    bundle = plan.bundle.with_planes(here, choose(accepted, last, trial), kinked) if has_scores else plan.bundle

    # Among kinks the radius sets the damping, and the planes set the step's length.
    among_kinks = (plan.depth > 0) | (last.sliding & (region.radius < jnp.inf))
    length = jnp.where(among_kinks, region.radius, region.length(plan.step))
    # A new plane that explains the disappointment mends the model, so the region hardly needs to shrink.
    mended = kinked & (agreement > -3) & (agreement < 0.75) & (accepted | (bundle.change(plan.step) > -promised / 2))
    radius = jnp.where(mended, 0.95 * length, region.after(length, accepted, agreement).radius)
    radius = jnp.where(kinked | last.sliding, jnp.minimum(radius, 4 * length), radius)
    region = region._replace(radius=jnp.where(is_step, radius, region.radius))

    probed = search.probing & (plan.step != 0)
    wary = jnp.where(is_step & passage.rough, 8, jnp.maximum(search.wary - 1, 0))
    drift = choose(accepted, drift.after(last, trial, wary > 0), drift._replace(probes=drift.probes - probed))
    contradictions = jnp.where(accepted & (jnp.abs(agreement - 1) < 0.4), 0, search.contradictions + contradicted)
    return search._replace(
        here=here,
        plan=plan._replace(bundle=bundle),
        region=region.around(here),
        box=box.after(trial, accepted, broken),
        drift=drift,
        contradictions=contradictions,
        wary=wary,
        noisy=(probed & passage.noisy) | (at_edge & (contradictions >= 2)),
        evaluations=search.evaluations + 1,
    )


def _decide(search: Search, has_scores: bool) -> Search:
    """Stop, or plan the next trial."""
    here, _, region, box, drift = search[:5]
    # A parameter that is lost in rounding error next to its bound stays where it is, and the others go on.
    pinned = search.noisy & box.arriving(here.point, drift.deviation)
    box = box.closed_at(here.point, pinned)
    plan = _plan(here, region, box, search.plan.bundle, has_scores)

    arrived = jnp.all(box.touches(here.point) | ~here.held)
    stationary = here.is_within(TOLERANCE) & ~here.saddle & arrived
    at_rest = stationary & ~drift.moving(here).any()
    if has_scores:
        at_rest |= _rests_on_kink(here, plan) & arrived & (search.contradictions + search.wary == 0)
    probe = drift.probe(here, box)
    probing = at_rest & jnp.any(probe != 0) & ~pinned.any()
    ran_away = jnp.any(drift.running & (drift.growth >= jnp.where(stationary, 15, _LONGEST_GROWTH)))
    stalled = jnp.all(here.point + plan.step == here.point) | (search.evaluations >= _MOST_EVALUATIONS)
    status = first_failure(
        (jnp.isnan(here.value), Status.NOT_FINITE),
        (pinned.any(), SEARCHING),
        (search.noisy.any(), Status.NO_CONVERGENCE),
        (stationary & here.flat.any(), Status.NOT_IDENTIFIED),
        (probing, SEARCHING),
        (at_rest, Status.OK),
        (ran_away | stalled, Status.NO_CONVERGENCE),
        (True, SEARCHING),
    )
    return search._replace(
        plan=plan._replace(step=jnp.where(probing, probe, plan.step)),
        region=region._replace(radius=jnp.where(pinned.any(), jnp.inf, region.radius)),
        box=box,
        contradictions=jnp.where(pinned.any(), 0, search.contradictions),
        afresh=pinned.any(),
        probing=probing,
        status=status,
    )


def advance(search: Search, point: Point, local: Local) -> Search:
    """The search after it has seen the objective at its next point."""
    has_scores = local.dispersion is not None
    trial = read(local, point, search.box.holds(local, point))
    return _decide(_try(search, trial, has_scores), has_scores)


def begin(start: Point, low: Point, high: Point, bends: Flag) -> Search:
    """A search that has evaluated nothing. See ``Region`` for ``bends``."""
    zero = jnp.zeros(())
    zeros = jnp.zeros(len(start))
    matrix = jnp.diag(zeros)
    none = zeros > 0
    no = jnp.array(False)
    return Search(
        here=Reading(
            start, zero, zeros, matrix, matrix, zeros, zeros, zeros, matrix, zeros, zeros, none, none, no, no, no
        ),
        plan=_Plan(zeros, zeros, zero, Bundle.empty(len(start))),
        region=Region(zeros, zero + jnp.inf, bends),
        box=Box(zeros + low, zeros + high, none, zeros),
        drift=Drift.at(start),
        contradictions=jnp.int32(0),
        wary=jnp.int32(0),
        noisy=none,
        afresh=jnp.array(True),
        probing=no,
        evaluations=jnp.int32(0),
        status=jnp.int32(SEARCHING),
    )
