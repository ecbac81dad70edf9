"""Posteriors, in effective draws a second, and what stands on them."""

import functools

import jax
import numpy as np
import regression
from case import REFERENCE, USUAL_CALL, Case, tenfold
from scipy import special

import darkmatter_jax as dm
from darkmatter_jax import reference

KEY = jax.random.key(0)


def economy(rng, rows):
    """Predictable consumption growth, and a return that satisfies the Euler equation at beta = 0.98 and gamma = 3."""
    signals = rng.normal(size=(rows, 2))
    growth = 0.02 + signals @ [0.015, 0.005] + 0.015 * rng.normal(size=rows)
    returns = np.exp(3 * growth + 0.1 * rng.normal(size=rows) - 0.005) / 0.98
    return {"growth": growth, "returns": returns, "z": np.column_stack([np.ones(rows), signals])}


def euler(p, d):
    """For one parameter vector, or a batch of them along the leading axis."""
    log_discount = -p[..., 1:] * d["growth"]
    return d["z"] * (p[..., :1] * log_discount.__array_namespace__().exp(log_discount) * d["returns"] - 1)[..., None]


def exponential_regressions(points, d):
    return d["z"] * (d["y"] - np.exp(points @ d["x"].T))[..., None]


def effective_draws(draws):
    import arviz

    return min(arviz.ess(draws[..., index]) for index in range(draws.shape[-1]))


def mean_and_sd(draws):
    flat = np.reshape(draws, (-1, draws.shape[-1]))
    return flat.mean(axis=0), flat.std(axis=0)


def in_standard_errors(answer):
    """Each mean and deviation in units of GMM's standard error, so that one tolerance tests them all."""
    draws, estimate, cov = answer
    mean, sd = mean_and_sd(draws)
    return 1 + (mean - estimate) / np.sqrt(np.diag(cov)), sd / np.sqrt(np.diag(cov))


def sampler(name, moments, batched, start, sizes, sample, **options):
    def data(rng, **size):
        d = sample(rng, **size)
        fit = dm.gmm(moments, start(d), d, covariance=dm.Robust())
        return d, np.asarray(fit.params), np.asarray(fit.cov)

    def independent_proposals(problem):
        """It is handed the GMM estimate and its covariance, and pays for neither. Ours finds its own."""
        d, *estimate = problem
        rng = np.random.default_rng(0)
        return reference.bayes.independent_draws(lambda points: batched(points, d), *estimate, rng), *estimate

    def ours(problem):
        d, *estimate = problem
        return dm.posterior(moments, start(d), d, key=KEY, lags=0).flat_draws, *estimate

    return Case(
        f"posterior/{name}",
        sizes,
        data,
        ours,
        {REFERENCE: independent_proposals},
        digest=in_standard_errors,
        tolerance=0.08,
        work=lambda answer: effective_draws(np.asarray(answer[0])),
        unit="effective draws",
        interfaces=("direct", "jit"),
        targets={("usual", "direct"): 3},
        **options,
    )


SIGNALS = dm.Model(lambda p, d: d[:, :1] - p, lambda p, d: d[:, 1:] - 2 * p)


def numpy_effective_sample(d):
    """On grids, with the mutual information found by bisection over multinomial samples."""
    grid = d[:, 0].mean() + np.linspace(-6, 6, 200) / np.sqrt(len(d))
    alone, both = (d[:, :size] - grid[:, None, None] * np.array([1, 2])[:size] for size in (1, 2))
    baseline, full = reference.tilt(alone), np.nan_to_num(reference.tilt(both).log_likelihood, nan=-np.inf)
    kl, weights = (
        reference.bayes.kl_divergence(full, baseline.log_likelihood),
        special.softmax(alone[..., 0] * baseline.eta, 1),
    )
    information = functools.partial(reference.bayes.mutual_information, baseline.log_likelihood, weights, samples=200)
    low, high, rng = 0.0, 6.0, np.random.default_rng(0)
    for _ in range(9):
        middle = (low + high) / 2
        low, high = (middle, high) if information(int(len(d) * np.expm1(middle)), rng) <= kl else (low, middle)
    return 1 + kl, 1 + low


def effective_sample(d):
    result = dm.effective_sample(SIGNALS, 0.0, d, key=KEY, lags=0)
    return 1 + result.kl, 1 + jax.numpy.log(result.ratio)


def numpy_abc(problem):
    x, simulations = problem
    rng = np.random.default_rng(0)
    means = rng.normal(size=simulations)
    gaps = [np.abs(part + rng.normal(size=(len(part), len(x))).mean(axis=1) - x.mean()) for part in np.split(means, 10)]
    return means[np.argpartition(np.concatenate(gaps), 1000)[:1000], None]


def abc(problem):
    x, simulations = problem

    def simulate(key, mean):
        return mean + jax.random.normal(key, x.shape)

    return dm.abc_posterior(jax.random.normal, simulate, jax.numpy.mean, x, key=KEY, simulations=simulations).flat_draws


CASES = [
    sampler("euler", euler, euler, lambda d: np.ones(2), tenfold("rows", 100, 250), economy, quick=USUAL_CALL),
    sampler(
        "ten",
        regression.moments,
        exponential_regressions,
        regression.start,
        tenfold("rows", 300, 1000, moments=12, parameters=10),
        regression.sample,
    ),
    Case(
        "effective_sample",
        tenfold("rows", 200, 1000),
        lambda rng, rows: rng.normal(size=(rows, 2)),
        effective_sample,
        {REFERENCE: numpy_effective_sample},
        tolerance=0.05,
        lanes=4,
    ),
    Case(
        "abc_posterior",
        tenfold("simulations", 100_000, 1_000_000),
        lambda rng, simulations: (1.02 + rng.permutation(np.linspace(-1, 1, 50)), simulations),
        abc,
        {REFERENCE: numpy_abc},
        # The posterior has mean 1 and variance 1/51. Each side keeps 1,000 draws, so their means differ by 0.045.
        digest=lambda draws: (1 + (np.mean(draws) - 1) * 51**0.5, 51**0.5 * np.std(draws)),
        tolerance=0.15,
        interfaces=("direct", "jit"),
    ),
]
