"""Compiles regions for the GPU engine. `docs/gpu.md` is the guide.

- `families` says which regions each backend takes, and turns one into calls.
- `codegen` writes CUDA source. It never sees a graph.
- `linker` joins the calls of many regions, and settles how each tensor is stored.
"""
