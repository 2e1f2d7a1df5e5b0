"""The `jaxhooks` logger, which is visible without any set-up, and warnings."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator

from tqdm import tqdm


class _Console(logging.Handler):
    """Prints above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            tqdm.write(self.format(record), file=sys.stderr, nolock=True)
        except Exception:
            self.handleError(record)


def _no_other_handler(_: logging.LogRecord) -> bool:
    handlers = (*logger.handlers, *logging.root.handlers)
    return all(isinstance(handler, _Console) for handler in handlers)


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)


@contextlib.contextmanager
def root_logger_held() -> Iterator[None]:
    """Keeps Orbax and Grain from calling `logging.basicConfig`, as they do if nobody has."""
    stand_in = _Console(logging.WARNING)
    stand_in.addFilter(lambda record: record.name != logger.name)
    if not logging.root.handlers:
        logging.root.addHandler(stand_in)
    try:
        yield
    finally:
        logging.root.removeHandler(stand_in)


logger = logging.getLogger("jaxhooks")
_console = _Console()
_console.addFilter(_no_other_handler)
logger.addHandler(_console)
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
