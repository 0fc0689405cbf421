"""The console that every command prints to."""

from rich.console import Console


def plain_console(*, stderr: bool = False) -> Console:
    """Paths and names are shown as they are, whatever brackets or colons they hold."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
