import threading

from click.testing import CliRunner

import jaxhooks as jh
from jaxhooks.cli import main


class Asker(jh.Hook):
    """Runs `jaxhooks profile` beside the job, and stops the job when that ends."""

    def __init__(self, *options):
        self.options = options
        self.in_loop = False

    def begin(self, ctx):
        def ask():
            self.result = CliRunner().invoke(main, ["profile", str(ctx.workdir), *self.options])

        self.thread = threading.Thread(target=ask)
        if ctx.is_chief:
            self.thread.start()

    def after_run(self, ctx, run):
        self.in_loop = self.thread.is_alive()
        if ctx.is_chief and not self.in_loop:
            ctx.request_stop()
