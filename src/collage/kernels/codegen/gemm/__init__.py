"""The GEMM core, through which every kernel multiplies. Start with `core.py`."""
