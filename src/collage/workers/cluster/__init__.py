"""Compiling, timing and racing on the machines of a Ray cluster."""
