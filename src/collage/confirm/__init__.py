"""Checks that a placement is right, and that it is faster end to end."""
