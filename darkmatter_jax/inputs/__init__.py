"""What users pass in: parameters, data and moment functions, converted and checked once."""
