"""How a long job tells its caller how far it is."""

from collections.abc import Callable

Progress = Callable[[int, int | None], None]  # (records done, their total if it is known)


def silent(done: int, total: int | None) -> None:
    """Reports nothing."""
