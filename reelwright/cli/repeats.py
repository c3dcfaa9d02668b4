"""Flags that are given more than once. Click alone would keep the last value without a word."""

from collections import Counter
from typing import Any

import click


class StackingOption(click.Option):
    """A text flag that keeps every value: one gives that text, and several give a tuple."""

    def add_to_parser(self, parser: Any, ctx: click.Context) -> None:
        parser.add_option(obj=self, opts=self.opts, dest=self.name, action="append")

    def type_cast_value(self, ctx: click.Context, value: Any) -> Any:
        if not isinstance(value, list):
            return super().type_cast_value(ctx, value)
        return value[0] if len(value) == 1 else tuple(value)


def tell_of_repeats(command: click.Command, args: list[str]) -> None:
    """Prints a notice for each flag that takes one value, and is given several times."""
    # A resilient parse ignores errors, which the real one that follows reports.
    parser = command.make_parser(click.Context(command, resilient_parsing=True))
    _, _, seen = parser.parse_args(list(args))
    for flag, count in Counter(seen).items():
        if count > 1 and not flag.multiple and not isinstance(flag, StackingOption):
            click.echo(f"Notice: {flag.opts[0]} is given {count} times, and only the last counts.", err=True)
