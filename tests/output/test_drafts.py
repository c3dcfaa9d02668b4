"""Taking a name, and clearing what killed jobs leave, beside other processes that are at work."""

import errno
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from reelwright import Job, UserError
from reelwright.job.settings import Settings
from reelwright.output import ClipWriter, clear_leftovers, deliver, delivery, space, writer
from reelwright.runner import Runner
from shared.media.video import read_comment

SAVE_MANY = """
import sys
from pathlib import Path
import numpy as np
from reelwright.output import clear_leftovers, save_mp4

def refuse(*_):
    raise PermissionError
if int(sys.argv[1]) % 2:
    Path.hardlink_to = refuse
print("ready", flush=True)
sys.stdin.read()
for number in range(int(sys.argv[2])):
    clear_leftovers()
    save_mp4([np.zeros((16, 16, 3), np.uint8)], (16, 16), 16, f"{sys.argv[1]} {number}", Path("out"), "boat")
"""
HOLD_A_DRAFT = """
import sys
from pathlib import Path
from reelwright.output.drafts import new_draft

with new_draft() as draft:
    draft.clip.write_text("half")
    (draft.hidden_folder_in(Path("Vidéos")) / "copy").write_text("ha")
    draft.claim(Path("Vidéos/boat.mp4"))
    print("ready", flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def start(root):
    """Starts a script, which says when it is ready and goes on once its stdin is closed."""

    def start(script, *arguments):
        command = [sys.executable, "-c", script, *map(str, arguments)]
        env = os.environ | {"PYTHONPATH": str(root)}
        processes.append(subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        return processes[-1]

    processes = []
    yield start
    for process in processes:
        with process:
            process.kill()


def files_in(*folders):
    return sorted(path for folder in folders for path in Path(folder).rglob("*"))


def small_job(**options):
    return Runner(Settings(device="cpu")).prepare(Job(prompt="a red circle", **options)).job


@pytest.mark.parametrize("total", [20, pytest.param(200, marks=pytest.mark.slow)])
def test_four_processes_that_write_one_name_lose_no_video(start, home, total):
    """Two of them can make no hard links, and each keeps clearing leftovers beside the others' drafts."""
    each = total // 4
    processes = [start(SAVE_MANY, number, each) for number in range(4)]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 4
    for process in processes:
        process.stdin.close()
    assert [process.wait() for process in processes] == [0] * 4
    videos = files_in("out")
    assert {video.name for video in videos} == {"boat.mp4", *(f"boat({number}).mp4" for number in range(2, total + 1))}
    assert set(map(read_comment, videos)) == {f"{process} {number}" for process in range(4) for number in range(each)}
    assert files_in(home / "unsaved") == []


def test_on_windows_a_rename_alone_takes_the_name(monkeypatch):
    def rename_as_windows_does(path, name):
        if name.name == "boat.mp4":
            name.write_text("another process was quicker")
        if name.exists():
            raise FileExistsError(errno.EEXIST, "Cannot create a file when that file already exists")
        path.replace(name)

    monkeypatch.setattr(delivery, "_RENAME_REPLACES", False)
    monkeypatch.setattr(Path, "rename", rename_as_windows_does)
    Path("made.mp4").write_text("ours")
    deliver(Path("made.mp4"), Path("out/boat.mp4"))
    found = {file.name: file.read_text() for file in files_in("out")}
    assert found == {"boat.mp4": "another process was quicker", "boat(2).mp4": "ours"}


def test_a_draft_is_cleared_only_once_its_process_is_dead(start, home):
    process = start(HOLD_A_DRAFT)
    assert process.stdout.readline() == "ready\n"
    before = files_in(home / "unsaved", "Vidéos")
    for path in before:
        os.utime(path, (0, 0))
    clear_leftovers()
    assert files_in(home / "unsaved", "Vidéos") == before
    process.kill()
    process.wait()
    clear_leftovers()
    assert files_in(home / "unsaved", "Vidéos") == []


def test_saved_work_goes_after_a_week_and_a_kept_video_never(cli, grey_renderer, home):
    days_old = {
        "unsaved/20260101-120000_boat_0a1b2c3d.mp4": 400,
        "unsaved/20260101-120000_frames_0a1b2c3d/00000.png": 400,
        "unsaved/.0123456789abcdef.partial": 0,  # the first release's drafts have no lock
        "cache/latents/recent.safetensors": 6,
        "cache/blocks/old.safetensors": 400,
    }
    expired = {"unsaved/.fedcba9876543210.partial": 8, "cache/latents/old.safetensors": 8, "cache/blocks/.1.partial": 8}
    for name, days in (days_old | expired).items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text("x")
        os.utime(home / name, (0, time.time() - days * 24 * 3600))
    assert cli("generate", "x", "--size", "32x32")[0] == 0
    assert [name for name in days_old | expired if (home / name).exists()] == list(days_old)


def test_the_reservation_covers_what_the_encoder_holds_back_and_the_copy(monkeypatch):
    def temporary_file(**options):
        reserved[options["dir"].name] = real(**options)
        return reserved[options["dir"].name]

    reserved, real = {}, space.TemporaryFile
    monkeypatch.setattr(space, "TemporaryFile", temporary_file)
    frame = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    with ClipWriter(small_job(size="256x256", frames=17), Path("out"), {}) as clip:
        clip.start("sdpa")
        for _ in range(17):
            clip.write(frame)
        left = {name: os.fstat(file.fileno()).st_size for name, file in reserved.items()}
        clip.finish()
    assert left.keys() == {"unsaved", "out"}
    assert min(left.values()) >= clip.path.stat().st_size
    assert list(Path("out").iterdir()) == [clip.path]


@pytest.mark.parametrize(("code", "is_full"), [(errno.ENOSPC, True), (errno.EIO, False), (errno.EACCES, False)])
def test_only_a_full_disk_is_told_to_free_space(monkeypatch, home, code, is_full):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(writer.Reservation, "free_frames", fail)
    with pytest.raises(UserError, match=os.strerror(code)) as raised, ClipWriter(small_job(), Path("out"), {}) as clip:
        clip.start("sdpa")
    assert ("Free some space" in str(raised.value)) == is_full
    assert files_in(home / "unsaved", "out") == []
