"""Names and amounts, as people are shown them."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Returns the text with escapes for control characters, and for bytes that are no text."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def table(rows: Sequence[Sequence[str]], left: int) -> str:
    """Returns the rows in columns, of which the first `left` are flush left."""
    formats = [f"{'<' if at < left else '>'}{max(map(len, cells))}" for at, cells in enumerate(zip(*rows, strict=True))]
    return "\n".join("  ".join(map(format, row, formats)) for row in rows)


def amount(value: float, units: tuple[str, ...] = ("", "k", "M", "G", "T", "P"), step: int = 1000) -> str:
    """Returns the value to three digits, with its unit."""
    power = next((power for power in range(len(units)) if value < 999.5 * step**power), len(units) - 1)
    return f"{value / step**power:.3g} {units[power]}".strip()


def bytes_text(count: int) -> str:
    return amount(count, ("B", "KiB", "MiB", "GiB", "TiB", "PiB"), 1024)
