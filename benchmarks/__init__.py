"""Benchmarks for Collage, and the models that they run."""
