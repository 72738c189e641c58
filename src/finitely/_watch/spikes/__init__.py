"""Steps whose loss or gradient norm is finite, but far above its recent range."""
