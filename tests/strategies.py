"""Runs on CPU the strategies that only accelerators get, as `JAXHOOKS_TEST_STRATEGY` says.

`single` and `masked` take the place of every fused strategy. With `gpu`, jobs choose and behave as
they would on a GPU.
"""

import os

from jaxhooks.engine import blueprint
from jaxhooks.evaluation import programs
from jaxhooks.programs.strategies import DynamicLoop, MaskedCount, SingleSteps, choose_strategy
from jaxhooks.programs.tracing import StepSignature
from tests.skips import does_not_apply

FORCED = os.environ.get("JAXHOOKS_TEST_STRATEGY")
ON_ACCELERATOR = os.environ.get("JAXHOOKS_TEST_DEVICES") == "accelerator"
IN_PLACE_OF_THE_LOOP = {"loop": DynamicLoop(), "single": SingleSteps(), "masked": MaskedCount(32)}

needs_the_loop = does_not_apply(bool(FORCED) or ON_ACCELERATOR, "is about the CPU's own strategy")


def use(name, patch=setattr):
    if name == "gpu":
        patch(StepSignature, "platform", "gpu")
        return

    def choose(*arguments):
        chosen = choose_strategy(*arguments)
        return IN_PLACE_OF_THE_LOOP[name] if chosen.is_fused else chosen

    for module in (blueprint, programs):
        patch(module, "choose_strategy", choose)
