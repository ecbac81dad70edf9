"""Only functions that cannot mix rows are excused from the check of their windows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from darkmatter_jax.out_of_sample.locality import is_row_by_row

LOCAL = {
    "regression": lambda x, p: x * (x[:, 0] - jnp.exp(x @ p))[:, None],
    "lag": lambda x, p: jnp.where(x[1:] > 0, x[:-1], p),
    "across columns": lambda x, p: jnp.stack([x.mean(axis=1), x[:, 1]], axis=1),
    "outer product": lambda x, p: (x[:, :, None] * x[:, None]).reshape(len(x), -1),
}
MIXING = {
    "mean": lambda x, p: x - x.mean(axis=0),
    "last row": lambda x, p: x - x[-1],
    "least squares": lambda x, p: x @ (x.T @ x),
    "kernel": lambda x, p: (x @ x.T) @ x,
    "roll": lambda x, p: jnp.roll(x, -1, axis=0),
    "reversal": lambda x, p: x[::-1],
    "sum to date": lambda x, p: x.cumsum(axis=0),
    "sort": lambda x, p: jnp.sort(x, axis=0),
    "reshape": lambda x, p: x.reshape(3, -1).T,
    "by way of one vector": lambda x, p: x.T.ravel().reshape(-1, 3),
    "branch": lambda x, p: jax.lax.cond(p[0] > 0, lambda: x / x.std(), lambda: x),
}


@pytest.mark.parametrize("name", LOCAL | MIXING)
def test_steps_that_could_mix_rows_are_found(name):
    jaxpr = jax.make_jaxpr((LOCAL | MIXING)[name])(np.ones((20, 3)), np.ones(3))
    assert is_row_by_row(jaxpr, range(19, 21)) == (name in LOCAL)
