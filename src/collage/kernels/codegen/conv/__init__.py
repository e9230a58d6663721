"""Sources and sinks for convolutions of any rank, by Winograd's minimal filtering.

A row of the product is a tile of pixels, and each position within a tile is a plane. Rows are
counted through the batch and all axes. `tiles.py` transforms a block's inputs, and `outputs.py`
transforms each chunk's sums back. Vectors follow the channels throughout.
"""
