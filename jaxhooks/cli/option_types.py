"""Types of numeric options. click's own would call a bad value "not a valid integer range"."""

import math
from typing import Any

import click


class WholeNumber(click.IntRange):
    name = "whole number"

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return "N"


class Seconds(click.FloatRange):
    name = "number of seconds"

    def __init__(self) -> None:
        super().__init__(min=0, min_open=True)

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return "SECS"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        seconds = super().convert(value, param, ctx)
        if math.isnan(seconds):  # it passes any range, and a wait for it would never end
            self.fail(f"{value!r} is not a valid {self.name}.", param, ctx)
        return seconds
