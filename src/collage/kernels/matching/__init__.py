"""From a region's nodes to descriptions and their operands. Nothing here emits code."""
