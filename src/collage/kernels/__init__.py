"""Generated kernels, in three layers. `docs/kernels.md` is the guide.

- `families` says which regions get a kernel, and which of its variants are worth measuring.
- `matching` reads a region's nodes into a description.
- `codegen` turns a description into machine code. It never sees a graph.
"""
