"""What a parser raises about a file's content; `read` adds the file's name."""


class Mistake(ValueError):
    """Something in a file that is malformed or ambiguous, and its line if it has one."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


class CellMistake(ValueError):
    """A mistake in a row of a parsed table, whose line in the file is still to be found."""

    def __init__(self, message: str, row: int) -> None:
        super().__init__(message)
        self.row = row


def quoted(value: str) -> str:
    """Quote a piece of a file, cut short enough for a message."""
    return repr(value if len(value) <= 40 else value[:40] + "...")
