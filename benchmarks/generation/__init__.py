"""Generates text on Collage and on the engines that are built for it."""
