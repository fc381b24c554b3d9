"""The rows of a Markdown table, each a figure beside its target."""

import math
import sys
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple


class Row(NamedTuple):
    measure: str
    jaxfm: str
    against: str = ""
    target: str = ""
    met: bool | None = None
    ratio: float = math.inf  # if given, the table lists the lowest first


Rows = Iterator[Row]
HEAD = "Measure", "jaxfm", "Against", "Target", "Met"
FAILED = "**failed**"


def surviving(measure: str, rows: Rows) -> Rows:
    """Those rows, and one that says so if making them fails."""
    try:
        yield from rows
    except Exception:
        yield failure(measure, traceback.format_exc())


def failure(measure: str, error: str) -> Row:
    print(error, file=sys.stderr)
    return Row(measure, FAILED, error.strip().rpartition("\n")[2][:200], met=False, ratio=0)


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds > 0.999 else f"{1000 * seconds:.3g} ms"


def millions(count: float) -> str:
    return f"{count / 1e6:,.1f} million"


def memory(result: dict[str, Any]) -> str:
    return f"{result['peak_gb']:.2f} GB"


def labelled(peer: str, is_complete: bool) -> str:
    return peer if is_complete else f"{peer}, stopped short"


def at_most(measure: str, value: float, limit: float, against: str = "") -> Row:
    return Row(measure, f"{value:.4f}", against, f"≤ {limit:.4f}", bool(value <= limit))


def at_least(measure: str, value: float, limit: float, against: str = "") -> Row:
    return Row(measure, f"{value:.4f}", against, f"≥ {limit:.4f}", bool(value >= limit))


def faster(measure: str, seconds: float, peer: str, peer_seconds: float, times: float) -> Row:
    return ahead(
        measure, duration(seconds), f"{peer}: {duration(peer_seconds)}", peer_seconds / seconds, times
    )


def ahead(measure: str, ours: str, against: str, ratio: float, times: float) -> Row:
    return Row(measure, f"{ours} ({ratio:.1f}×)", against, f"≥ {times:.3g}×", bool(ratio >= times))


def under(measure: str, seconds: float, limit: float) -> Row:
    return Row(measure, duration(seconds), "", f"< {duration(limit)}", bool(seconds < limit))


def parts(ours: dict[str, Any]) -> Row:
    times = "; ".join(duration(ours[part]) for part in ("set_up", "compiling", "step"))
    return Row("Of which set-up; compiling; each pass", times)


def line(row: Row, columns: int = len(HEAD)) -> str:
    verdict = {True: "yes", False: "**no**", None: ""}[row.met]
    return f"| {' | '.join((*row[:4], verdict)[:columns])} |"


def markdown(rows: list[Row], head: tuple[str, ...]) -> str:
    lines = [line(row, len(head)) for row in sorted(rows, key=lambda row: row.ratio)]
    return "\n".join([f"| {' | '.join(head)} |", "|---" * len(head) + "|", *lines])
