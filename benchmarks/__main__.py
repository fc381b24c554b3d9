"""Run jaxfm and its peers side by side, and print Markdown tables of the figures beside their targets."""

import argparse
import json
import sys
import time
import traceback
from pathlib import Path
from typing import Any

from benchmarks import datasets, machine
from benchmarks.bench import Bench
from benchmarks.sections import SECTIONS, SIMULATED
from benchmarks.table import Row, markdown


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=f"sections: {', '.join(SECTIONS)}\n\n{datasets.__doc__}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--data", type=Path, metavar="PATH", help="the folder of real data")
    parser.add_argument(
        "--peers", type=Path, metavar="PYTHON", help="a Python that has the peers; else one is made"
    )
    parser.add_argument("--only", default=",".join(SECTIONS), metavar="A,B", help="the sections to run")
    parser.add_argument("--quick", action="store_true", help="check that the jobs run, on tiny slices")
    parser.add_argument("--out", type=Path, metavar="FILE.json", help="where to write the raw figures")
    options = parser.parse_args()
    options.only = options.only.split(",")
    if unknown := [name for name in options.only if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}; choose from {', '.join(SECTIONS)}")
    if not (set(options.only) <= set(SIMULATED) or (options.data and options.data.is_dir())):
        parser.error(f"--data must name a folder, except with --only {','.join(SIMULATED)}")
    return options


def run_section(name: str, bench: Bench) -> dict[str, Any]:
    """Print a section's table. If it fails, the rows so far are kept."""
    rows: list[Row] = []
    began, first_job, error = time.perf_counter(), len(bench.log), None
    try:
        for row in SECTIONS[name](bench):
            rows.append(row)
    except Exception:
        error = traceback.format_exc()
    seconds = time.perf_counter() - began
    title, _, notes = (SECTIONS[name].__doc__ or name).partition("\n")
    parts = [f"## {title.rstrip('.')}", " ".join(notes.split()), markdown(rows)]
    parts.append(f"**Failed:**\n\n```\n{error}```" if error else "")
    print(*filter(None, parts), sep="\n\n", end="\n\n", flush=True)
    print(f"{name} took {seconds:.0f} s\n", file=sys.stderr)
    table = [row._asdict() for row in rows]
    return {"rows": table, "jobs": bench.log[first_job:], "seconds": seconds, "error": error}


def main() -> int:
    options = parse()
    bench = Bench(options.data, options.peers, options.quick)
    report: dict[str, Any] = {"machine": machine.describe(), "quick": options.quick, "sections": {}}
    print(report["machine"], end="\n\n", flush=True)
    if options.quick:
        print("**A quick run: these figures mean nothing.**\n")
    for name in options.only:
        report["sections"][name] = run_section(name, bench)
        if "peers" not in report and any(entry["job"].startswith("peers") for entry in bench.log):
            report["peers"] = bench.peer("versions")
        if options.out:
            options.out.write_text(json.dumps(report, indent=1, ensure_ascii=False, default=float), "utf-8")
    if "peers" in report:
        print(f"Peers: {', '.join(' '.join(pair) for pair in report['peers'].items())}.")
    return any(section["error"] for section in report["sections"].values())


if __name__ == "__main__":
    sys.exit(main())
