"""Turns a cover of the graph into a bundle, or into standard ONNX. Measures nothing."""
