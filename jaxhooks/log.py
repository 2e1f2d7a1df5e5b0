"""The `jaxhooks` logger, which is visible without any set-up. `notices` has the warnings.

It shows no secret or control character. Newlines stay, so whoever puts a user's name in a
message gives its `repr`, or makes it `printable`.
"""

import contextlib
import logging
import sys
from collections.abc import Iterator

from jaxhooks.escaping import presentable

VERBATIM = {"is_verbatim": True}  # as `extra`, for a line that the user's own code has made


class _Console(logging.Handler):
    """Prints above the progress bar, and shows a notice's code after its text."""

    def format(self, record: logging.LogRecord) -> str:
        line = super().format(record)
        return f"{line} [{record.notice}]" if hasattr(record, "notice") else line

    def emit(self, record: logging.LogRecord) -> None:
        try:
            from tqdm import tqdm  # here, since the readers of a workdir seldom log

            tqdm.write(self.format(record), file=sys.stderr, nolock=True)
        except Exception:
            self.handleError(record)


def _no_other_handler(_: logging.LogRecord) -> bool:
    handlers = (*logger.handlers, *logging.root.handlers)
    return all(isinstance(handler, _Console) for handler in handlers)


def _make_presentable(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    shown = message if hasattr(record, "is_verbatim") else presentable(message)
    if shown != message:
        record.msg = shown
        record.args = ()
    return True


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
logger.addFilter(_make_presentable)
_console = _Console()
_console.addFilter(_no_other_handler)
logger.addHandler(_console)
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
