"""The ways to call a case, each derived from its function of one sample."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import darkmatter_jax as dm

_BATCH_BYTES = 2**26
# Lanes repeat this many samples, so that a slow peer can check every one.
_MOST_SAMPLES = 8


class Call(NamedTuple):
    """Our side of a row. Answer i of ``answers(run())`` is for sample i modulo their number."""

    run: Callable
    samples: list
    answers: Callable = lambda output: [output]


def _of_arrays(case, sample):
    """Our function of the arrays alone, with the sample's other leaves held static."""
    static = eqx.filter(sample, eqx.is_array, inverse=True)
    return lambda arrays: case.ours(eqx.combine(arrays, static))


def _on_device(sample):
    return jax.block_until_ready(jax.device_put(eqx.filter(sample, eqx.is_array)))


def _stacked(samples):
    return _on_device(jax.tree.map(lambda *leaves: np.stack(leaves), *eqx.filter(samples, eqx.is_array)))


def _unstacked(output):
    leaves, structure = jax.tree.flatten(jax.device_get(output))
    return [structure.unflatten(lane) for lane in zip(*leaves, strict=True)]


def _lanes_and_samples(case, draw):
    first, lanes = draw(), case.lanes
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(eqx.filter(first, eqx.is_array)))
    while lanes > 2 and lanes * size > _BATCH_BYTES:
        lanes //= 2
    return lanes, [first, *(draw() for _ in range(min(lanes, _MOST_SAMPLES) - 1))]


def direct(case, draw):
    """A plain call on NumPy arrays."""
    sample = draw()
    return Call(lambda: case.ours(sample), [sample])


def device(case, draw):
    """A plain call on arrays that JAX already holds."""
    sample = draw()
    placed = eqx.combine(_on_device(sample), sample)
    return Call(lambda: case.ours(placed), [sample])


def jit(case, draw):
    """The user's own ``jit``."""
    sample = draw()
    function, arrays = jax.jit(_of_arrays(case, sample)), _on_device(sample)
    return Call(lambda: function(arrays), [sample])


def vmap(case, draw):
    """The user's own ``jit`` of ``vmap``."""
    lanes, samples = (1, [draw()]) if case.batched else _lanes_and_samples(case, draw)
    function = jax.jit(jax.vmap(_of_arrays(case, samples[0])))
    arrays = _on_device(samples[0]) if case.batched else _stacked(samples * (lanes // len(samples)))
    call = Call(lambda: function(arrays), samples)
    return call if case.batched else call._replace(answers=_unstacked)


def sweep(case, draw):
    """``dm.sweep``, over a grid with one cell for each sample."""
    lanes, samples = (1, [draw()]) if case.batched else _lanes_and_samples(case, draw)
    function = _of_arrays(case, samples[0])
    arrays = _on_device(samples[0]) if case.batched else _stacked(samples)
    grid, key = {"sample": np.arange(len(jax.tree.leaves(arrays)[0]))}, jax.random.key(0)

    def study(key, point):
        # A sweep refuses replications that ignore their key, and adding under 1 leaves the sample as it is.
        sample = (point["sample"] + jax.random.uniform(key, maxval=0.5)).astype(jnp.int32)
        return function(jax.tree.map(lambda leaf: leaf[sample], arrays))

    def run(**options):
        return dm.sweep(study, grid, key=key, replications=lanes**2 // len(samples), **options).values

    def answers(values):
        replications = _unstacked(jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), values))
        return replications if case.batched else [lane for cells in replications for lane in _unstacked(cells)]

    return Call(run, samples, answers)


# A case for the command or for a new process starts that process itself.
IN_A_CHILD = ("command", "process")
INTERFACES = {way.__name__: way for way in (direct, device, jit, vmap, sweep)} | dict.fromkeys(IN_A_CHILD, direct)
