"""Races GPU plans against each single backend and against PyTorch: `python -m benchmarks.gpu`."""
