#pragma once

// A matrix is an image of one row. Axes go from the innermost to the outermost.
struct TensorMap {
  const char* address;
  int itemsize, pixels, sizes[4], lower[2], upper[2], strides[2];
};
