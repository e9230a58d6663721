"""An example backend for Collage: dense layers in NumPy."""
