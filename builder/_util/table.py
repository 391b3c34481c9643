"""Tables in plain text."""

from collections.abc import Sequence

from verify._exports import as_text

_WIDEST = 60


def clipped(name: str, width: int = _WIDEST) -> str:
    """A name as one printable line, without its middle if it is long."""
    text = as_text(name)
    return text if len(text) <= width else f"{text[: width // 2 - 2]}...{text[1 - width // 2 :]}"


def table(rows: Sequence[Sequence[str]], left: int) -> str:
    """Lays out `rows` under the first as a heading. The first `left` columns are flush left, and the others right."""
    from rich.cells import cell_len  # slow to import

    cells = [list(map(clipped, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])

    def padded(column: int, text: str) -> str:
        gap = " " * (widths[column] - cell_len(text))
        return text + gap if column < left else gap + text

    return "\n".join("  ".join(padded(*cell) for cell in enumerate(row)).rstrip() for row in cells)
