"""A training loop for JAX: as fast as an on-device scan, with hooks on exact steps."""

import lazy_loader

from jaxhooks import old_pickles

old_pickles.register_old_modules()

# The public names stand in __init__.pyi. They load on first use, so that the command line answers
# without waiting for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
