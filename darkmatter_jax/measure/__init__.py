"""The dark matter measure: how much more the full model claims to know about θ than the baseline can."""
