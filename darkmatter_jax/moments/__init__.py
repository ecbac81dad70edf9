"""Models, the roles of their parameters, and the sources of ḡ, G and S."""
