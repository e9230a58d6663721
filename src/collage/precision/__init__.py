"""The search under an accuracy budget. Start with `lowering.py`."""
