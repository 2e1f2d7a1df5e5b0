import os

# Here, so that the processes that tests start get it too.
if os.environ.get("JAXHOOKS_TEST_STRATEGY"):
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    from tests import strategies

    strategies.use(strategies.FORCED)
