"""The finite-sample measures that the fragility is the limit of."""
