"""From a kernel's description to CUDA source. Nothing here knows of graphs."""
