"""Products with constant weights."""
