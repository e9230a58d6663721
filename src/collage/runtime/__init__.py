"""Loading a bundle and running it. Imports NumPy and the engines that the bundle uses."""
