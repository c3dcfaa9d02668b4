"""Peak RAM of a whole demo job with finishing and music, at 5 and 50 seconds: python -m benchmarks.long_clip [SIZE]

Linux only. Each length runs in a process of its own, with an empty data folder.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
import wave
from pathlib import Path

import numpy as np

from benchmarks.timing import report

LAUNCHER = Path(__file__).parents[1] / "wgp.py"
JOB = "--model demo --size 80x128 --steps 2 --seed 1 --output-fps 32 --interpolator ffmpeg --device cpu"
RATE = 44_100


def peak_mib(seconds: int, output_size: str) -> float:
    """The most RAM that the job's process held."""
    with tempfile.TemporaryDirectory() as folder:
        with wave.open(f"{folder}/tone.wav", "wb") as tone:
            tone.setparams((1, 2, RATE, 0, "NONE", ""))
            tone.writeframes((8000 * np.sin(np.arange(seconds * RATE) / 16)).astype("<i2").tobytes())
        options = f"{JOB} --seconds {seconds} --output-size {output_size} --audio tone.wav".split()
        command = [sys.executable, str(LAUNCHER), "generate", "a red circle moving left", *options]
        environment = os.environ | {"REELWRIGHT_HOME": folder}
        with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL) as process:
            peak = 0
            while process.poll() is None:  # ru_maxrss would include this process's own peak
                status = Path(f"/proc/{process.pid}/status").read_text(encoding="utf-8")
                peak = max([peak, *map(int, re.findall(r"VmHWM:\s*(\d+)", status))])
                time.sleep(0.05)
    if process.returncode:
        raise RuntimeError("The job failed.")
    return peak / 1024


def main(output_size: str = "1080x1920") -> None:
    for length in (5, 50):
        start = time.perf_counter()
        peak = peak_mib(length, output_size)
        report(f"{length} seconds at {output_size}", peak_mib=peak, seconds=time.perf_counter() - start)


if __name__ == "__main__":
    main(*sys.argv[1:])
