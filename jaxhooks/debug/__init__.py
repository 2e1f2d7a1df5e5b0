"""Finding a NaN's origin or a silent bug, watching tensors, replaying, and comparing two jobs."""

import lazy_loader

# The public names stand in __init__.pyi. They load on first use, so that only those that talk gRPC
# need the `debug` extra.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
