"""Sets Reelwright up in .venv if need be, then runs it. Needs nothing but Python 3.11 or newer.

python start.py [ARGUMENTS]         the same arguments as wgp.py
python start.py test [ARGUMENTS]    the same arguments as pytest
"""

from __future__ import annotations

import hashlib
import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
TORCH_INDEX = "https://download.pytorch.org/whl"
GPU_TORCH = "torch==2.11.0"  # on Linux this brings Triton 3.6.0, the pair that the kernels are tested with
CPU_TORCH = "torch==2.13.0+cpu"
WINDOWS_TRITON = "triton-windows>=3.6,<3.7"


def cuda_build() -> str | None:
    """The newest of PyTorch's CUDA builds that the driver and every card can run. None without an NVIDIA card."""
    query = ["nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]
    try:
        report = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout
        cards = [line.split(",") for line in report.strip().splitlines()]
        driver, capability = int(cards[0][0].split(".")[0]), min(float(card[1]) for card in cards)
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        return None
    if capability < 7.5:  # before Turing
        return "cu126"
    return "cu130" if driver >= 580 else "cu128"


def torch_choices(platform: str, cuda: str | None) -> list[list[str]]:
    """Arguments for pip, to try in turn."""
    if cuda == "cu130" and platform == "linux":  # the build on PyPI
        return [[GPU_TORCH]]
    if cuda:
        return [[f"{GPU_TORCH}+{cuda}", "--index-url", f"{TORCH_INDEX}/{cuda}"]]
    if platform == "darwin":
        return [["torch"]]
    return [[CPU_TORCH], [CPU_TORCH, "--index-url", f"{TORCH_INDEX}/cpu", "--retries", "1"], ["torch"]]


def succeeds(*command: str | Path) -> bool:
    # Set-up talks on stderr, so that stdout holds only what the program prints.
    return subprocess.run(command, stdout=sys.stderr, check=False).returncode == 0


def install(*choices: list[str]) -> None:
    for arguments in choices:
        print(f"Installing {' '.join(arguments)}", file=sys.stderr)
        if succeeds(PYTHON, "-m", "pip", "install", "--disable-pip-version-check", *arguments):
            return
    sys.exit("The installation failed: see pip's message above. Run the command again to carry on.")


def create_environment() -> None:
    if not succeeds(sys.executable, "-m", "venv", VENV):
        sys.exit(f'"{VENV}" could not be made. On Debian and Ubuntu, install the package python3-venv.')
    cuda = cuda_build()
    install(*torch_choices(sys.platform, cuda))
    if cuda and sys.platform == "win32":
        install([WINDOWS_TRITON])


def set_up(requirements: list[str]) -> None:
    """A stamp is written after each stage, so an interrupted set-up carries on and a finished one is skipped."""
    created = VENV / "torch.stamp"
    if not (created.exists() and PYTHON.exists()):
        create_environment()
        for stamp in VENV.glob("*.stamp"):
            stamp.unlink()
        created.touch()
    for name in requirements:
        stamp, digest = VENV / f"{name}.stamp", hashlib.sha256((ROOT / name).read_bytes()).digest()
        if not stamp.exists() or stamp.read_bytes() != digest:
            install(["-r", str(ROOT / name)])
            stamp.write_bytes(digest)


def main(arguments: list[str]) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036 (this file is what an old Python runs)
        sys.exit(f"Reelwright needs Python 3.11 or newer, and this is {sys.version.split()[0]}.")
    if arguments[:1] == ["test"]:
        set_up(["requirements.txt", "requirements-dev.txt"])
        os.chdir(ROOT)
        command = [str(PYTHON), "-m", "pytest", *arguments[1:]]
    else:
        set_up(["requirements.txt"])
        command = [str(PYTHON), str(ROOT / "wgp.py"), *arguments]
    if sys.platform != "win32":
        os.execv(PYTHON, command)
    signal.signal(signal.SIGINT, lambda *_: None)  # the child hears Ctrl+C too, and decides the exit status
    return subprocess.call(command)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
