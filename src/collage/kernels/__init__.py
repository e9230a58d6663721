"""Kernels that TVM compiles: one module for each family, and the pieces that they share."""
