"""The GPU engine: launches of several libraries on one stream and one arena, as a CUDA graph."""
