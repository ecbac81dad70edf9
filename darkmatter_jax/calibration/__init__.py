"""The search for the least fragile calibration."""
