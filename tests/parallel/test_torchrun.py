"""The real launcher on the demo model."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch

from reelwright import Job
from reelwright.job.settings import RankSettings, Settings
from reelwright.runner import Runner
from shared.attention.router import Attention
from shared.monitor import Monitor
from shared.parallel.layout import Layout
from shared.parallel.rank_groups import RankGroups
from shared.parallel.ulysses import Ulysses
from tests.finishing.finishing_files import probe
from tests.measures import psnr, read_pngs
from tests.parallel.worlds import world_of

ROOT = Path(__file__).parents[2]
LOCAL = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
JOB = {"prompt": "a red circle moving left", "model": "demo", "steps": 4, "seed": 2, "format": "png"}
LONG = ["generate", "a red circle", "--model", "demo", "--device", "cpu", "--steps", "1000", "--parallel", "ulysses"]


@contextmanager
def torchrun(*arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *LOCAL, "wgp.py", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}, **pipes) as launcher:
        try:
            yield launcher
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in psutil.Process(launcher.pid).children(recursive=True) if launcher.poll() is None else ():
                    process.kill()
            launcher.kill()


def denoising_ranks(launcher):
    assert any("denoise" in line for line in launcher.stderr)
    return sorted(psutil.Process(launcher.pid).children(), key=lambda process: process.environ()["RANK"])


@pytest.mark.slow
def test_a_lost_rank_fails_this_job_and_the_next_even_without_the_launcher(home, tmp_path):
    runner = Runner(RankSettings(ranks=2, parallel="ulysses", device="cpu", output_dir=str(tmp_path)))
    task = runner.prepare(Job(**JOB, size="32x32", frames=5))
    home.mkdir(exist_ok=True)
    (home / "fault-1").write_text("death 1")
    with world_of(2, home, exit_status=1):
        assert "A rank has died" in runner.attempt(task, Monitor()).error
        assert "lost in an earlier job" in runner.attempt(task, Monitor()).error


@pytest.mark.slow
def test_rank_0_finishes_the_shots_that_the_ranks_share(tmp_path):
    job = "--model demo --size 32x32 --frames 5 --steps 2 --shot red --shot blue --device cpu --parallel ulysses"
    finishing = "--output-fps 32 --interpolator ffmpeg --output-size 48x64"
    with torchrun("generate", *job.split(), *finishing.split(), "--output-dir", tmp_path / "out") as launcher:
        _, errors = launcher.communicate()
    assert launcher.returncode == 0, errors
    assert [probe(video).shape for video in (tmp_path / "out").iterdir()] == [(48, 64, 32, 18)]


@pytest.mark.slow
def test_a_dead_rank_ends_the_job_with_an_error(tmp_path):
    with torchrun(*LONG, "--output-dir", tmp_path / "out") as launcher:
        ranks = denoising_ranks(launcher)
        ranks[1].kill()
        output, _ = launcher.communicate(timeout=25)  # after 30 s torchrun would kill a rank that hangs
    assert (launcher.returncode, output) == (1, "")
    assert not any(rank.is_running() for rank in ranks)
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.slow
def test_an_interrupt_stops_every_rank(tmp_path):
    with torchrun(*LONG, "--output-dir", tmp_path) as launcher:
        ranks = denoising_ranks(launcher)
        launcher.send_signal(signal.SIGINT)
        _, errors = launcher.communicate(timeout=25)
    assert errors.count("Interrupted.") == 1
    assert not any(rank.is_running() for rank in ranks)


@pytest.mark.parametrize(
    ("device", "strategies"),
    [
        pytest.param("cpu", ["ring"], marks=pytest.mark.slow),
        pytest.param("cuda:0", ["ulysses", "ring", "guidance"], marks=pytest.mark.gpu),
    ],
)
def test_two_ranks_make_the_videos_of_one_and_only_rank_0_tells(tmp_path, device, strategies):
    jobs = [JOB | {"attention": mode, "quality": "exact", "precision": "bf16"} for mode in ("sdpa", "int8")]
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    runner = Runner(Settings(device=device, output_dir=str(tmp_path / "alone")))
    alone = [read_pngs(runner.generate(Job(**job)).output) for job in jobs]  # first, so that its trials serve all
    batch = ["batch", tmp_path / "jobs.json", "--device", device, "--json"]
    with ExitStack() as stack:
        launchers = {
            name: stack.enter_context(torchrun(*batch, "--parallel", name, "--output-dir", tmp_path / name))
            for name in strategies
        }
        for name, launcher in launchers.items():
            output, errors = launcher.communicate(timeout=180)
            assert launcher.returncode == 0, errors
            results = [json.loads(line) for line in output.splitlines()]
            scores = [psnr(read_pngs(Path(made["output"])), video) for made, video in zip(results, alone, strict=True)]
            print(name, scores)
            assert min(scores) > 30  # rounding leaves over 40 dB, and missing the other rank's keys under 20
            assert [result["attention"] for result in results] == ["sdpa", "int8"]
            assert name in results[0]["plan"]
            assert errors.count("2 done.") == 1
            assert sorted(path.suffix for path in (tmp_path / name).iterdir()) == ["", "", ".html"]  # and one index


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_world_of_one_exchanges_with_itself(home, device):
    """All of NCCL that one card can show, since it refuses two ranks there."""
    q, k, v = torch.randn(3, 1, 333, 3, 128, device=device).bfloat16()
    with world_of(1, home) as world:
        crew = RankGroups(world, Layout(), own_cards=device != "cpu")
        assert (crew.team.cards is not None) == (device != "cpu")
        with crew.working(Monitor()):
            attended = Ulysses(team=crew.team, counts=[333]).prepare(k, v)(q, 0)
            assert torch.equal(crew.everyone.gather(q[0], [100]), q[0, :100])
            assert not len(crew.everyone.swap(q.flatten()[:0], [0], [0])())
        torch.testing.assert_close(attended, Attention().prepare(k, v)(q, 0))
