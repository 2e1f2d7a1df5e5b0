"""Finding a NaN's origin, and watching tensors."""
