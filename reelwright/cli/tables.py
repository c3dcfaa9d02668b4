"""Tables for the terminal."""

import io
from collections.abc import Sequence

_UNLIMITED_WIDTH = 1_000_000


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Aligns the rows in columns. Cells are never wrapped, cut or read as markup, so that a path can be copied."""
    from rich.console import Console  # imported late, to keep `--help` quick
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*map(Text, row))
    output = io.StringIO()
    Console(file=output, width=_UNLIMITED_WIDTH, force_terminal=False, color_system=None).print(table)
    return "\n".join(line.rstrip(" ") for line in output.getvalue().removesuffix("\n").split("\n"))
