#!/usr/bin/env python3
"""Time `check` on 5,000 tasks, one of them broken, against Python merely reading the same files.

Usage: benches/check.py [ROUNDS]
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import rig

TASKS = 5000
BROKEN = "task-4321"


def read_all(folder: Path) -> float:
    start = time.perf_counter()
    for path in folder.rglob("*"):
        if path.is_file():
            path.read_bytes()
    return time.perf_counter() - start


def check(folder: Path, subject: str) -> float:
    seconds, output = rig.timed([rig.BINARY, "check", subject, "--format", "json"], folder, code=2)
    report = json.loads(output)
    if report["tasks"] != TASKS or [BROKEN in found["message"] for found in report["diagnostics"]] != [True]:
        raise SystemExit(f"the broken task alone should be named:\n{output}")
    return seconds


def main() -> None:
    rounds = int(sys.argv[1]) if len(sys.argv) > 1 else 5
    rig.build_binary()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rig.write_tasks(folder / "tasks", TASKS)
        (folder / "tasks" / BROKEN / "tests/test.sh").unlink()
        pipeline = "version: 1\ndatasets: {all: {path: tasks}}\nsteps: {main: {eval: {dataset: all, agent: oracle}}}\n"
        (folder / "evalwright.yaml").write_text(pipeline)
        times = [(read_all(folder), check(folder, "tasks"), check(folder, "evalwright.yaml")) for _ in range(rounds)]
    reading, *checks = (statistics.median(column) for column in zip(*times, strict=True))
    print(f"Python reading the files: {reading:.2f} s")
    for subject, seconds in zip(["the folder", "a pipeline"], checks, strict=True):
        print(f"check of {subject}: {seconds:.2f} s, {seconds / reading:.2f} of that; the target is 2 s")


if __name__ == "__main__":
    main()
