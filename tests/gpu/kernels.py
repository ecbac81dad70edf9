"""The main kernels, at sizes worth a GPU. To add one, decorate a function of float64 arrays with their shapes.

Sizes avoid powers of two, which hide faults in the compiler's tiling.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import darkmatter_jax as dm

KEY = jax.random.key(0)
SAMPLES = (1500, 600, 6)
SAMPLE = SAMPLES[1:]
LINEAR = dm.Model(lambda p, d: d[:, :3] - p, lambda p, d: d[:, 3:] - 2 * p)
WITH_NUISANCE = dm.Model(lambda p, d: d[:, :3] - p[0], lambda p, d: d[:, 3:] - p[0] - p[1] ** 3, nuisance=1)


class Kernel(NamedTuple):
    function: Callable
    shapes: tuple[tuple[int, ...], ...]
    most_passes: int  # of any loop of fixed length, which is long where a CPU's chunks or paths have been kept


KERNELS: dict[str, Kernel] = {}


def kernel(*shapes, lanes=False, most_passes=200):
    """Register a function. With ``lanes``, it is mapped over the leading axis of its first argument."""

    def register(function):
        mapped = jax.vmap(function, (0, *[None] * (len(shapes) - 1))) if lanes else function
        KERNELS[function.__name__.replace("_", " ")] = Kernel(mapped, shapes, most_passes)
        return function

    return register


def regression(sample, parameters):
    """Moments, a start and data, for a regression with every other column as an instrument."""

    def moments(slopes, d):
        return d["z"] * (d["y"] - jnp.exp(d["x"] @ slopes))[:, None]

    data = {"y": sample[:, 0], "x": sample[:, 1 : 1 + parameters] + sample[:, :1], "z": sample[:, 1:]}
    return moments, np.zeros(parameters), data


@kernel((9000, 1000, 6))
def tilt(batch):
    return dm.tilt(batch)


@kernel(SAMPLES)
def tilt_gradient(batch):
    return jax.grad(lambda batch: dm.tilt(batch).log_likelihood.sum())(batch)


@kernel((10_000, 2), (500, 2), (500, 1000))
def simulated_likelihood(points, observed, shocks):
    def moments(p, d):
        paths = jnp.exp(p[0] + p[1] * d["shocks"]).cumsum(axis=1)
        return d["observed"] - jnp.column_stack([paths.mean(axis=1), paths.std(axis=1)])

    return dm.log_likelihood(moments, points, {"observed": observed, "shocks": shocks}, batched=True)


@kernel((5,))
def limit_law(eigenvalues):
    law = dm.limits.overfitting(eigenvalues)
    return law.sample(KEY, 10**8), law.quantile(jnp.linspace(0.01, 0.99, 999))


@kernel(SAMPLES, lanes=True)
def fragility_of_samples(sample):
    return dm.fragility(LINEAR, np.zeros(3), sample)


@kernel((1500, 2), SAMPLE, lanes=True)
def fragility_of_parameters(params, sample):
    return dm.fragility(WITH_NUISANCE, params, sample, feature=lambda p: p[0] ** 2)


@kernel((500, 400, 45), lanes=True)
def fragility_of_45_moments(sample):
    model = dm.Model(lambda p, d: d[:, :5] - p, lambda p, d: d[:, 5:] - jnp.tile(p, 8))
    return dm.fragility(model, np.zeros(5), sample, dm.Robust())


@kernel(SAMPLE)
def fragility_interval(sample):
    return dm.fragility_interval(LINEAR, np.zeros(3), sample, key=KEY)


@kernel(SAMPLES, lanes=True)
def iterated_gmm(sample):
    return dm.gmm(*regression(sample, 3))


@kernel(SAMPLES, lanes=True)
def linear_two_step_gmm(sample):
    return dm.gmm(LINEAR, np.zeros(3), sample, "two-step", dm.Robust())


@kernel((450, 600, 34), lanes=True)
def cue_of_33_moments(sample):
    return dm.gmm(*regression(sample, 5), "cue", dm.HAC(lags=2))


@kernel(SAMPLES, lanes=True)
def gel(sample):
    return dm.gel(*regression(sample, 3), "el", lags=0)


@kernel(SAMPLES, lanes=True)
def mle(sample):
    return dm.mle(lambda p, d: -jnp.logaddexp(0, d[:, 1:] @ p), np.zeros(5), sample, dm.Clustered(np.arange(600) // 9))


@kernel(SAMPLE)
def windows(sample):
    return dm.windows(LINEAR, np.zeros(3), sample, size=250)


@kernel((2,))
def simulated_model(values):
    def simulate(key, p, n):
        return p["mean"] + p["scale"] * jax.random.normal(key, (n,))

    model = dm.SimulatedModel(simulate, lambda x: {"mean": x.mean(), "sd": x.std()}, lambda x: {"top": x.max()})
    targets = dm.Targets({"mean": values[0], "sd": values[1], "top": 3.0}, rows=90)
    return dm.fragility(model, dm.gmm(model, {"mean": 0.0, "scale": 1.0}, targets), targets)


@kernel((3000,), SAMPLE)
def confidence_set(values, sample):
    return dm.confidence_set(lambda p, d: d - p, [values], sample, "k")


@kernel(SAMPLE, most_passes=2000)
def posterior(sample):
    return dm.posterior(WITH_NUISANCE, np.ones(2), sample, key=KEY).draws


@kernel(SAMPLE, most_passes=2000)
def effective_sample(sample):
    return dm.effective_sample(WITH_NUISANCE, np.ones(2), sample, key=KEY)


@kernel(SAMPLE, most_passes=2000)
def overfitting(sample):
    return dm.overfitting(WITH_NUISANCE, np.ones(2), sample, key=KEY, lags=0)


@kernel(SAMPLE)
def chernoff(sample):
    return dm.chernoff(WITH_NUISANCE, np.ones(2), sample, [0.1, 0], lags=0)


@kernel((200,))
def abc(sample):
    def simulate(key, mean):
        return mean + jax.random.normal(key, sample.shape)

    return dm.abc_posterior(jax.random.normal, simulate, jnp.mean, sample, key=KEY)


@kernel((3000,), lanes=True)
def time_varying_disaster(gamma):
    return dm.models.TimeVaryingDisaster(gamma=gamma).fragility()


@kernel(())
def simulated_rare_disaster(p):
    return dm.models.RareDisaster(p=p).fragility(method="simulation")


@kernel(())
def long_run_risk(gamma):
    return dm.models.LongRunRisk(gamma=gamma).fragility()


@kernel((), most_passes=2000)
def simulated_long_run_risk(gamma):
    return dm.models.LongRunRisk(gamma=gamma).fragility(method="simulation")


@kernel((30,), lanes=True, most_passes=2100)
def global_long_run_risk(gamma):
    return dm.models.LongRunRisk(gamma=gamma, solution="global").prices()


@kernel((), most_passes=2100)
def habit(gamma):
    return dm.models.Habit(gamma=gamma).fragility()


@kernel((3000,), lanes=True, most_passes=2000)
def annual_samples(seed):
    return dm.models.LongRunRisk.bansal_yaron().simulate_annual(jax.random.key(seed.astype(int)), 80)
