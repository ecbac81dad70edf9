FragilityInterval = fragility_interval = None
