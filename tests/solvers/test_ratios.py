"""The toolkit for Markov economies, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import darkmatter_jax as dm
from darkmatter_jax.solvers import Discrete, Markov, Normal, State, price_ratio, wealth_ratio

MU, SIGMA, GAMMA, LOG_DELTA = 0.02, 0.02, 3.0, -0.02
X = np.array([-0.01, 0.0, 0.015])


def growth_chain(rhos=(0.8,), nodes=10, reach=0.06, news=0.004, growth_nodes=1):
    """Expected growth is a sum of independent AR(1) states."""
    names = [f"x{index}" for index in range(len(rhos))]

    def transition(z, e):
        moved = {f"next_{name}": rho * z[name] + news * e[name] for name, rho in zip(names, rhos, strict=True)}
        return moved | {"growth": MU + sum(z.values()) + SIGMA * e["growth"]}

    shocks = dict.fromkeys(names, Normal(3)) | {"growth": Normal(growth_nodes)}
    return Markov(dict.fromkeys(names, State(-reach, reach, nodes)), shocks, transition)


def power_claim(chain, log_delta=LOG_DELTA, **options):
    return price_ratio(chain, lambda d: log_delta - GAMMA * d["growth"], "growth", **options)


def strips(rhos, states, log_delta=LOG_DELTA):
    """ln F as the sum over maturities of exponential-affine prices."""
    sums = (1 - jnp.asarray(rhos)[:, None] ** np.arange(3001)) / (1 - jnp.asarray(rhos)[:, None])
    variance = SIGMA**2 + jnp.sum((0.004 * sums[:, :-1]) ** 2, axis=0)
    levels = jnp.cumsum(log_delta + (1 - GAMMA) * MU + (1 - GAMMA) ** 2 * variance / 2)
    return jax.nn.logsumexp(levels + (1 - GAMMA) * jnp.asarray(states) @ sums[:, 1:], axis=-1)


@pytest.mark.slow
def test_a_claim_is_the_sum_of_its_strips_and_compiles_once(no_compilation, monkeypatch):
    claim = power_claim(growth_chain())
    assert_allclose(np.log(claim({"x0": X})), strips([0.8], X[:, None]), atol=1e-8)
    rate = -LOG_DELTA + GAMMA * (MU + X) - (GAMMA * SIGMA) ** 2 / 2
    assert_allclose(claim.risk_free_rate({"x0": X}), rate, atol=1e-12)
    assert claim.error < 1e-6 > claim.euler_error
    assert claim.outside == 0
    assert "Euler error" in str(claim)

    monkeypatch.setitem(globals(), "MU", 0.03)
    with no_compilation():
        changed = power_claim(growth_chain())
    assert_allclose(changed.log_ratio({"x0": X}), strips([0.8], X[:, None]), atol=1e-8)


@pytest.mark.slow
def test_three_states():
    rhos, point = (0.8, 0.5, -0.3), (0.01, -0.005, 0.002)
    claim = power_claim(growth_chain(rhos, nodes=5, reach=0.04))
    states = {f"x{index}": value for index, value in enumerate(point)}
    assert_allclose([claim.log_ratio(states), claim.log_ratio.at_few(states)], strips(rhos, point), atol=1e-6)


@pytest.mark.slow
def test_two_derivatives_in_the_state_and_the_parameters_stay_in_their_lane():
    def solved(point):
        rho, log_delta, x = point
        return power_claim(growth_chain((rho,)), log_delta).log_ratio({"x0": x})

    def exact(point):
        return strips(point[:1], point[2:], point[1])

    points = np.array([[0.8, -0.02, 0.01], [0.8, 0.1, 0.01]])
    hessians = jax.jit(jax.vmap(jax.hessian(solved)))(points)
    assert_allclose(hessians[0], jax.hessian(exact)(points[0]), rtol=1e-5)
    assert np.isnan(hessians[1]).all()


def test_a_function_keeps_two_derivatives_at_the_end_of_its_grid():
    function = growth_chain().grid.through(np.exp(np.linspace(0, 1, 10)))
    curvature = jax.jit(jax.vmap(jax.grad(jax.grad(lambda x: function({"x0": x})))))
    inside, outside = curvature(0.06 + np.array([-1e-12, 1e-12]))
    assert_allclose(inside, outside, rtol=1e-3)
    far = {"x0": np.array([-0.1, 0.03, 0.2])}
    assert_allclose(function(far), function.at_few(far), rtol=1e-10)


def test_wealth_exists_just_when_borovicka_and_stachurski_say():
    """With constant volatility their coefficient is 0.9980155 at δ = 0.998, and wealth is finite if it is below 1."""

    def transition(z, e):
        return {"next_x": 0.979 * z["x"] + 0.00034 * e["x"], "growth": 0.0015 + z["x"] + 0.0078 * e["growth"]}

    def solve(_, point):
        chain = Markov({"x": State(-0.016, 0.012, 8)}, {"x": Normal(3), "growth": Normal(1)}, transition)
        return wealth_ratio(chain, "growth", delta=point["scale"] * 0.998 / 0.9980155, gamma=10, psi=1.5)

    runs = dm.sweep(solve, {"scale": [0.99999, 1.00001]}, key=jax.random.key(0))
    assert runs.values.status.ravel().tolist() == [dm.Status.OK, dm.Status.NO_FINITE_PRICE]
    assert np.isnan(runs.values.log_ratio.coefficients[1]).all()


def test_independent_disasters_with_any_preferences():
    def transition(z, e):
        return {"next_idle": z["idle"] / 2, "growth": MU + SIGMA * e["normal"] + e["disaster"]}

    @jax.jit
    def solve(delta, gamma, psi):
        shocks = {"normal": Normal(1), "disaster": Discrete([0, -0.3], [0.98, 0.02])}
        chain = Markov({"idle": State(-1, 1, 2)}, shocks, transition)
        wealth = wealth_ratio(chain, "growth", delta=delta, gamma=gamma, psi=psi)
        claim = price_ratio(chain, wealth.log_discount_factor, "growth")
        return wealth({"idle": 0.0}), claim({"idle": 0.0}), claim.premium({"idle": 0.0})

    def log_moment(power):
        return power * MU + (power * SIGMA) ** 2 / 2 + np.log(0.98 + 0.02 * np.exp(-0.3 * power))

    for delta, gamma, psi in [(0.97, 5.0, 1.5), (0.97, 1.0, 1.0), (0.97, 1.0005, 0.9995), (1.005, 2.0, 0.5)]:
        certain = MU - 0.006 if gamma == 1 else log_moment(1 - gamma) / (1 - gamma)
        ratio = 1 / np.expm1(-np.log(delta) - (1 - 1 / psi) * certain)
        premium = log_moment(1) + log_moment(-gamma) - log_moment(1 - gamma)
        assert_allclose(solve(delta, gamma, psi), [ratio, ratio, premium], rtol=1e-8)


def test_shocks_are_drawn_from_the_laws_that_are_integrated():
    def transition(z, e):
        return {"next_v": 0.5 * z["v"] + e["v"], "event": e["event"]}

    shocks = {
        "v": Normal(7, lambda z: -0.5 * z["v"]),
        "event": Discrete([0, 1], lambda z: [1 / (1 + z["v"]), z["v"] / (1 + z["v"])]),
    }
    chain = Markov({"v": State(0, 8)}, shocks, transition)
    path = jax.device_get(chain.simulate(jax.random.key(0), 100_000, burn_in=20))
    assert path["v"].min() == 0
    assert_allclose(path["next_v"][:-1], path["v"][1:], atol=1e-14)
    assert abs(np.mean(path["event"] - path["v"] / (1 + path["v"]))) < 0.005
    points, masses = shocks["v"].rule({"v": np.zeros(1)}, checking=False)
    assert_allclose([masses.sum(), (points * masses).sum()], [1, (2 * np.pi) ** -0.5], rtol=1e-4)


@pytest.mark.parametrize(
    ("solve", "message"),
    [
        (lambda: power_claim(growth_chain(), log_delta=0.1), "no finite price"),
        (lambda: power_claim(growth_chain(reach=0.005)), "outside it"),
        (lambda: power_claim(growth_chain(), tolerance=1e-15), "too coarse"),
        (lambda: power_claim(growth_chain(news=np.nan)), "missing or infinite"),
        (lambda: price_ratio(growth_chain(), lambda d: 0.0, "grwth"), "Did you mean 'growth'"),
        (lambda: power_claim(Markov({"x": State(0, 1)}, {"e": Normal()}, lambda z, e: {})), "'next_x'"),
        (lambda: growth_chain(reach=-1), "`low` below `high`"),
        (lambda: growth_chain((0.1,) * 4), "at most 3"),
    ],
)
def test_failures_are_named(solve, message):
    with pytest.raises(ValueError, match=message):
        solve()


@pytest.mark.slow
def test_one_node_is_refused_for_a_shock_that_is_not_linear():
    def transition(z, e):
        return {"next_x": z["x"] / 2, "growth": 0.01 * e["shock"] ** 2}

    with pytest.raises(ValueError, match="too coarse"):
        power_claim(Markov({"x": State(-1, 1, 2)}, {"shock": Normal(1)}, transition))
