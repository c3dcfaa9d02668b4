"""How long the commands that load no model take: python -m benchmarks.startup"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.timing import report

LAUNCHER = Path(__file__).parents[1] / "wgp.py"


def seconds(*arguments: str | Path) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, LAUNCHER, *arguments], check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        jobs, sweep = Path(folder, "jobs.json"), {"seed": list(range(100)), "steps": list(range(10, 20))}
        jobs.write_text(json.dumps({"model": "demo", "prompt": "a red circle", "sweep": sweep}), encoding="utf-8")
        for what, arguments in {
            "--help": ["--help"],
            "dry run of 1,000 jobs": ["batch", str(jobs), "--dry-run"],
        }.items():
            report(what, seconds=statistics.median(seconds(*arguments) for _ in range(5)))


if __name__ == "__main__":
    main()
