"""GMM, generalised empirical likelihood and maximum likelihood. All share one solver and one result type."""
