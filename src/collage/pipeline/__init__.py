"""The stages put together, behind the public functions."""
