"""What users pass in: parameters and data, converted and checked once."""
