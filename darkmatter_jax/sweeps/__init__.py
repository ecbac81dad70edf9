"""Run any JAX function over a grid and many replications. Nothing here knows any econometrics."""
