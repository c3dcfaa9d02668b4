import json
import os
import re
import subprocess
import sys
from pathlib import Path

import av
import pytest
from PIL import Image

from reelwright import Job, generate
from reelwright.job.settings import save_settings
from reelwright.output import read_job
from shared.folders import config_folder

SMALL = ["--size", "32x32", "--frames", "5", "--steps", "2"]


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return path


def test_generate_makes_a_video_that_holds_its_job(cli, tiny_wan):
    status, [line] = cli("generate", 'a "cat": <b>/?\n猫', "--model", tiny_wan, *SMALL, "--output-dir", "vidéo 测试")
    assert (status, line["status"], line["attention"], line["error"]) == (0, "done", "sdpa", None)
    assert line["seconds"].keys() >= {"load", "text", "denoise", "decode"}
    [output] = Path("vidéo 测试").absolute().iterdir()
    assert str(output) == line["output"]
    assert read_job(output).model_dump(mode="json") == line["job"]
    assert line["job"]["prompt"] == 'a "cat": <b>/?\n猫'
    with av.open(output) as video:
        assert [(frame.width, frame.height) for frame in video.decode(video=0)] == [(32, 32)] * 5


def test_a_record_makes_the_same_frames_again(tiny_wan):
    job = Job(prompt="a cat", model=str(tiny_wan), size="32x32", frames=5, steps=2, format="png")
    save_settings(device="cpu")
    first = generate(job).output
    again = generate(read_job(first))
    assert "denoise" in again.seconds
    second = again.output
    frames = [[file.read_bytes() for file in sorted(folder.glob("*.png"))] for folder in (first, second)]
    assert first != second
    assert len(frames[0]) == 5
    assert frames[0] == frames[1]


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["--version"],
        ["generate", "x", "--dry-run", "--card", "rtx4070", "--system", "windows"],
        ["generate", "x", "--dry-run", "--model", "wan2.1-t2v-14b"],
        ["generate", "x", "--dry-run", "--model", "demo"],
    ],
)
def test_help_and_dry_runs_import_nothing_heavy(root, arguments):
    command = [sys.executable, "-X", "importtime", root / "wgp.py", *arguments]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in run.stderr.splitlines()}
    assert "pydantic" in imported
    assert not imported & {"torch", "gradio", "transformers", "diffusers", "huggingface_hub"}
    assert ("reelwright.plan.machine" in imported) == ("--dry-run" in arguments)
    assert not Path("outputs").exists()


def test_a_dry_run_states_the_download(cli):
    status, [line] = cli("generate", "a cat", "--model", "wan2.1-t2v-1.3b", "--dry-run")
    assert (status, line["status"], line["output"]) == (0, "planned", None)
    assert any("14.8 GB" in notice for notice in line["notices"])


def test_exit_statuses(cli, grey_renderer):
    assert cli("generate", "x", "--stpes", "3") == (2, [])
    assert cli("generate", "x", "--steps", "many") == (2, [])
    status, [line] = cli("generate", "x", "--model", "wan2.1-t2v-13b")
    assert (status, line["status"]) == (1, "failed")
    assert "Did you mean" in line["error"]
    grey_renderer.faults["x"] = KeyboardInterrupt()
    assert cli("generate", "x") == (130, [])


def test_one_failure_does_not_stop_a_batch(cli, grey_renderer):
    grey_renderer.faults["crash"] = RuntimeError("out of memory")
    jobs = write(
        "jobs.json", [{"prompt": "one"}, {"prompt": "crash"}, {"prompt": "typo", "step": 3}, 7, {"prompt": "two"}]
    )
    status, lines = cli("batch", "absent.txt", jobs)
    assert status == 1
    assert [line["status"] for line in lines] == ["failed", "done", "failed", "failed", "failed", "done"]
    assert "out of memory" in lines[2]["error"]
    assert lines[3]["error"] == '"jobs.json", job 3: Unknown key \'step\'. Did you mean "steps"?'
    assert sorted(path.suffix for path in Path("outputs").iterdir()) == [".html", ".mp4", ".mp4"]


def test_every_job_is_validated_before_the_first_runs(cli, grey_renderer, monkeypatch):
    said = []
    monkeypatch.setattr("reelwright.cli.jobs.say", lambda text: said.append((text, len(grey_renderer.prompts))))
    cli("batch", write("jobs.json", [{"prompt": "one"}, {"prompt": "two", "steps": 0}]))
    assert [runs for text, runs in said if "job 2" in text] == [0]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '[{"prompt": "猫"},\n{"prompt": "a dog"}]'),
        ("a.JSON", '{"version": 1, "jobs": [{"prompt": "猫"}, {"prompt": "a dog"}]}'),
        ("a.json", '[{"version": 1.0, "prompt": "猫"}, {"version": "1", "prompt": "a dog"}]'),
        ("a.Toml", 'prompt = "猫"\n[[jobs]]\n\n[[jobs]]\nprompt = "a dog"\n'),
        ("a.TXT", "# ideas\n猫\n\n  \na dog \n"),
    ],
)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_every_kind_of_file_gives_the_same_jobs(cli, name, text, encoding, newline):
    status, lines = cli("batch", write(name, text.replace("\n", newline).encode(encoding)), "--dry-run")
    assert (status, [line["job"]["prompt"] for line in lines]) == (0, ["猫", "a dog"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "un café".encode("cp1252"), "UTF-8"),
        ("a.txt", b"a cat\r\n" + "a dog".encode("utf-16-le"), "UTF-8"),  # PowerShell's >> onto a UTF-8 file
        ("a.txt", b"\n", "0 jobs"),
        ("a.txt", b"x\n" * 10_001, "10,000"),
        ("a.txt", b"x" * 5 * 2**20, "4 MiB"),
        ("a.json", b"[" * 100_000, "nested"),
        ("a.json", b"[" * 9 + b"]" * 9, "nested"),
        ("a.json", b'{"prompt": "x",}', "line 1"),
        ("a.json", b'{"prompt": "x", "prompt": "y"}', "2 times"),
        ("a.json", b'{"prompt": "x", "guidance": NaN}', "finite"),
        ("a.json", b'{"prompt": "x", "version": 2}', "Update Reelwright"),
        ("a.toml", b"prompt = x", "not valid TOML"),
        ("a.yaml", b"prompt,steps", ".json, .toml, .csv, .tsv or .txt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_fault(cli, name, content, message):
    status, [line] = cli("batch", write(name, content), "--dry-run")
    assert status == 1
    assert name in line["error"]
    assert message in line["error"]


def test_flags_win_over_a_file_and_paths_start_beside_it(cli):
    write("work/look.toml", b"steps = 3\nframes = 9\nshift = 2")
    jobs = write("work/jobs.json", {"prompt": "x", "preset": "look.toml", "frames": 13, "shift": 4})
    _, [line] = cli("batch", jobs, "--shift", "6", "--dry-run")
    assert (line["job"]["steps"], line["job"]["frames"], line["job"]["shift"]) == (3, 13, 6)


def test_a_preset_is_utf8_under_any_locale(root):
    preset = write("vidéo 测试/p.json", '{"prompt": "一只猫"}'.encode())
    legacy = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": "cp1252"}
    command = [sys.executable, root / "wgp.py", "generate", "--preset", preset.name, "--dry-run"]
    plain, as_json = (
        subprocess.check_output(command + more, env=legacy, cwd=preset.parent) for more in ([], ["--json"])
    )
    assert json.loads(as_json)["job"]["prompt"] == "一只猫"
    assert rb"\u732b" in plain


def test_every_listed_preset_and_model_can_be_planned(cli):
    write(config_folder() / "presets" / "Mine.json", {"steps": 2})
    presets, models = [line["name"] for line in cli("presets")[1]], {line["id"]: line for line in cli("models")[1]}
    assert {"draft", "mine"} <= set(presets)
    assert models["demo"]["download_bytes"] == 0 < models["wan2.1-t2v-14b"]["download_bytes"]
    Image.new("RGB", (96, 64)).save("start.png")
    Path("dance").mkdir()
    for frame in range(5):
        Image.new("RGB", (96, 64)).save(f"dance/{frame}.png")
    jobs = [{"preset": name} for name in presets] + [{"model": id} for id in models]
    for job in jobs:
        if re.search(r"-(i2v|flf2v|inp)", str(job)):
            job |= {"image": "start.png", "end_image": "start.png"}
        elif job.get("preset", "").startswith("svi"):
            job["image"] = "start.png"
        elif "animate" in str(job):
            job |= {"image": "start.png", "driving_video": "dance"}
    flags = ["--prompt", "x", "--dry-run", "--accept-licence", "minimax-h3"]
    _, lines = cli("batch", write("all.json", jobs), *flags)
    assert [line["error"] for line in lines] == [None] * len(jobs)
