"""The `jaxhooks` logger, which is visible without any set-up."""

import logging
import sys

from tqdm import tqdm


class _DefaultHandler(logging.Handler):
    """Prints above the progress bar, unless the program has set up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if logging.root.handlers or len(logger.handlers) > 1:
            return
        try:
            tqdm.write(self.format(record), file=sys.stderr, nolock=True)
        except Exception:
            self.handleError(record)


logger = logging.getLogger("jaxhooks")
logger.addHandler(_DefaultHandler())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
