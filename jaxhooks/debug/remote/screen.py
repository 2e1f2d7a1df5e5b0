"""A terminal on which other threads can print while a line is being typed."""

import importlib.util
import re
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Screen:
    """`complete` gives the words that may end the line, from the text before its last word."""

    def __init__(self, complete: Callable[[str], Iterable[str]]) -> None:
        self.interactive = sys.stdin.isatty() and sys.stdout.isatty()
        self._lock = threading.Lock()
        self._prompt: str | None = None  # while one is showing
        self._words = complete
        self._readline: Any = None
        if self.interactive and importlib.util.find_spec("readline"):
            self._readline = readline = importlib.import_module("readline")
            readline.set_completer(self._complete)
            readline.set_completer_delims(" ")
            is_libedit = "libedit" in (readline.__doc__ or "")
            readline.parse_and_bind("bind ^I rl_complete" if is_libedit else "tab: complete")

    def say(self, *lines: str) -> None:
        # Names and source come from the network: they must not reach the terminal as commands.
        text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], "\n".join(lines)) + "\n"
        with self._lock:
            if self._prompt and self._readline:
                typed = self._readline.get_line_buffer()
                # With libedit, the buffer holds the line before until a key is pressed.
                text = f"\r\x1b[K{text}{self._prompt}{'' if typed.endswith(chr(10)) else typed}"
            print(text, end="", flush=True)

    def ask(self, prompt: str) -> str:
        self._prompt = prompt
        try:
            return input(prompt if self.interactive else "")
        finally:
            self._prompt = None

    def _complete(self, start: str, index: int) -> str | None:
        before = self._readline.get_line_buffer()[: self._readline.get_begidx()]
        words = [word for word in self._words(before) if word.startswith(start)]
        return words[index] if index < len(words) else None
