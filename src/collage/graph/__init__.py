"""The model as Collage sees it: prepared, typed, and cut into regions."""
