"""Text from users and their files, made safe to show."""

from __future__ import annotations


def for_terminal(text: object) -> str:
    """`text` on one line, with control characters written as escapes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def for_csv(text: object) -> str:
    """`text` as a cell that a spreadsheet does not run as a formula."""
    cell = for_terminal(text)
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
