"""From a kernel's description to machine code. Nothing here knows of graphs."""
