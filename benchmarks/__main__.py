"""Run jaxfm and its peers side by side, and print Markdown tables of the figures beside their targets."""

import argparse
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks import datasets, machine
from benchmarks.bench import Bench
from benchmarks.sections import HEADS, SECTIONS, SIMULATED
from benchmarks.table import FAILED, HEAD, Row, line, markdown, surviving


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
    parser.add_argument(
        "--match", default="", metavar="REGEX", help="the cases of untuned, matrix and device"
    )
    parser.add_argument("--scale", type=float, default=1, metavar="X", help="multiplies simulated sizes")
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, on a busy machine")
    parser.add_argument("--out", type=Path, metavar="FILE.json", help="where to write the raw figures")
    options = parser.parse_args()
    options.only = options.only.split(",")
    if unknown := [name for name in options.only if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}; choose from {', '.join(SECTIONS)}")
    if not (set(options.only) <= set(SIMULATED) or (options.data and options.data.is_dir())):
        parser.error(f"--data must name a folder, except with --only {','.join(SIMULATED)}")
    return options


def run_section(name: str, bench: Bench) -> dict[str, Any]:
    """Print a section's rows as they come, on standard error, and then its table."""
    rows: list[Row] = []
    began, first_job = time.perf_counter(), len(bench.log)
    for row in surviving(name, SECTIONS[name](bench)):
        print(line(row), file=sys.stderr, flush=True)
        rows.append(row)
    seconds = time.perf_counter() - began
    title, _, notes = (SECTIONS[name].__doc__ or name).partition("\n")
    parts = [f"## {title.rstrip('.')}", " ".join(notes.split()), markdown(rows, HEADS.get(name, HEAD))]
    print(*filter(None, parts), sep="\n\n", end="\n\n", flush=True)
    print(f"{name} took {seconds:.0f} s\n", file=sys.stderr)
    return {"rows": [row._asdict() for row in rows], "jobs": bench.log[first_job:], "seconds": seconds}


def main() -> int:
    options = parse()
    bench = Bench(options.data, options.peers, options.quick, options.scale, options.match)
    if options.cpu_time:
        os.environ[machine.CPU_TIME] = "1"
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
    return any(row["jaxfm"] == FAILED for section in report["sections"].values() for row in section["rows"])


if __name__ == "__main__":
    sys.exit(main())
