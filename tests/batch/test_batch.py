import errno
import json
import os
import shutil
import time
import zipfile
from contextlib import nullcontext
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

from reelwright import Job
from reelwright.batch.history import History
from reelwright.batch.prepare import prepare_batch
from reelwright.batch.read import BatchItem
from reelwright.batch.stand_ins import StandIns
from reelwright.job.settings import Settings
from reelwright.runner import Runner
from shared.folders import DEFAULTS
from shared.media import inputs

SMALL = {"model": "demo", "size": "32x32", "frames": 5}


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return path


def picture(name, colour="red"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (32, 32), colour).save(name)


def column(lines, key):
    return [line[key] if key in line else line["job"] and line["job"][key] for line in lines]


def mark_of(runner, job):
    return prepare_batch(runner, [BatchItem("", job)], StandIns(), History())[0].task.mark


def test_a_sweep_multiplies_a_job_under_one_seed(cli):
    jobs = write("a.toml", 'prompt = "x"\n[sweep]\nsteps = [2, 3]\nguidance = [1, 4.5, -1]')
    status, lines = cli("batch", jobs, "--dry-run")
    assert (status, column(lines, "steps")) == (1, [2, 2, None, 3, 3, None])
    assert column(lines, "guidance") == [1, 4.5, None] * 2
    assert len(set(column(lines, "seed")) - {None}) == 1
    assert column(cli("batch", jobs, "--guidance", "2", "--dry-run")[1], "steps") == [2, 3]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sweep": {"stesp": [1, 2]}}, 'Did you mean "steps"'),
        ({"sweep": {"steps": 3}}, "a list of values"),
        ({"sweep": {"steps": []}}, "a list of values"),
        ({"name": "{sede}"}, 'Did you mean "seed"'),
        ({"name": "{seed"}, "unmatched brace"),
        ({"name": "{prompt:x}"}, "number of characters"),
    ],
)
def test_a_bad_sweep_or_name_spoils_only_its_job(cli, keys, message):
    _, [bad, good] = cli("batch", write("a.json", [keys, {}]), "--prompt", "x", "--dry-run")
    assert message in bad["error"]
    assert good["status"] == "planned"


def test_a_second_run_makes_only_what_is_missing(cli, grey_renderer):
    entries = [{"prompt": "fixed", "seed": 1}, {"prompt": "drawn"}, {"prompt": "drawn"}, {"prompt": "crash"}]
    jobs = write("a.json", SMALL | {"jobs": entries})
    grey_renderer.faults["crash"] = RuntimeError("once")
    _, first = cli("batch", jobs)
    grey_renderer.faults.clear()
    status, second = cli("batch", jobs)
    assert (status, column(second, "status")) == (0, ["skipped"] * 3 + ["done"])
    assert {(line["output"], line["job"]["seed"]) for line in second[:3]} == {
        (line["output"], line["job"]["seed"]) for line in first[:3]
    }
    Path(first[0]["output"]).rename("outputs/renamed.mp4")
    Path(first[1]["output"]).unlink()
    assert column(cli("batch", jobs, "--dry-run")[1], "status") == ["skipped", "skipped", "planned", "skipped"]
    assert column(cli("batch", jobs)[1], "status") == ["skipped", "skipped", "done", "skipped"]
    for flags in (["--steps", "3"], ["--again"], ["--output-dir", "other"]):
        assert column(cli("batch", jobs, *flags)[1], "status") == ["done"] * 4


def test_a_resumed_sweep_keeps_its_drawn_seed(cli, grey_renderer):
    jobs = write("a.json", SMALL | {"format": "png", "sweep": {"prompt": ["one", "two"]}})
    grey_renderer.faults["one"] = RuntimeError("once")
    seed = cli("batch", jobs)[1][1]["job"]["seed"]
    grey_renderer.faults.clear()
    _, lines = cli("batch", jobs)
    assert (column(lines, "status"), column(lines, "seed")) == (["done", "skipped"], [seed, seed])


def test_a_folder_gives_a_job_for_each_image_and_a_changed_one_is_made_again(cli, grey_renderer):
    for name in ("a.png", "b.JPG", ".hidden.png"):
        picture(f"shots/{name}")
    write("shots/a.txt", "\ufeffa red circle\r\n")
    status, lines = cli("batch", "shots", "--dry-run")
    assert (status, lines[0]["job"]["prompt"], "no prompt" in lines[1]["error"]) == (1, "a red circle", True)
    flags = ["--prompt", "x", "--name", "{image}", "--size", "32x32"]
    assert [Path(output).name for output in column(cli("batch", "shots", *flags)[1], "output")] == ["a.mp4", "b.mp4"]
    Image.new("RGB", (48, 48)).save("shots/a.png")
    _, lines = cli("batch", "shots", *flags)
    assert (column(lines, "status"), Path(lines[0]["output"]).name) == (["done", "skipped"], "a(2).mp4")


def test_inputs_are_found_beside_the_file_and_flags_in_the_current_folder(cli):
    for name in ("work/shots/a.png", "work/shots/b.png", "work/c.png", "c.png"):
        picture(name)
    write("work/look.json", {"image": "c.png"})
    jobs = write("work/a.json", SMALL | {"prompt": "x", "jobs": [{"image": "shots"}, {"preset": "look.json"}]})
    images = [os.path.relpath(image) for image in column(cli("batch", jobs, "--dry-run")[1], "image")]
    assert images == [str(Path("work", name)) for name in ("shots/a.png", "shots/b.png", "c.png")]
    assert (
        column(cli("batch", jobs, "--image", "c.png", "--dry-run")[1], "image") == [str(Path("c.png").absolute())] * 2
    )


def test_a_batch_opens_an_input_once_and_remembers_nothing_afterwards(cli, monkeypatch):
    opened = []
    monkeypatch.setattr(inputs, "load_image", lambda path: opened.append(path) or Image.open(path))
    picture("a.png")
    jobs = write("a.json", {"prompt": "x", "image": "a.png", "sweep": {"steps": [1, 2, 3]}})
    assert (cli("batch", jobs, "--dry-run")[0], len(opened)) == (0, 1)
    assert (cli("batch", jobs, "--dry-run")[0], len(opened)) == (0, 2)


def test_a_lora_that_was_downloaded_meanwhile_is_the_same_job():
    runner, job = (
        Runner(Settings(device="cpu")),
        Job(prompt="x", loras=[{"path": "a.safetensors", "repo": "o/r", "bytes": 9}]),
    )
    mark, task = mark_of(runner, job), runner.prepare(job)
    dim, file = task.model.spec.config.dim, write(task.job.loras[0].path, "")
    shapes = {"A": (1, dim), "B": (dim, 1)}
    save_file(
        {f"blocks.0.self_attn.q.lora_{part}.weight": np.ones(shape, "f4") for part, shape in shapes.items()}, file
    )
    assert mark_of(runner, job) == mark


def test_jobs_that_share_weights_run_together(cli, grey_renderer):
    shutil.copytree(DEFAULTS / "demo", "other")
    entries = [
        {"prompt": "1"},
        {"prompt": "4", "model": "other"},
        {"prompt": "3", "precision": "bf16"},
        {"prompt": "2"},
    ]
    assert cli("batch", write("a.json", SMALL | {"jobs": entries}))[0] == 0
    assert grey_renderer.prompts == ["1", "2", "3", "4"]


@pytest.mark.parametrize("format", ["mp4", "png"])
def test_one_of_our_videos_is_made_again(cli, grey_renderer, format):
    preset = write("look.json", {"steps": 3, "fps": 24, "format": format})
    _, [first] = cli("batch", write("a.json", SMALL | {"prompt": "x", "preset": "look.json"}))
    preset.unlink()
    for _ in range(2):
        _, [again] = cli("batch", first["output"])
        assert (again["status"], again["job"]) == ("done", first["job"] | {"preset": None})
    assert cli("batch", first["output"], "--seed", "4")[1][0]["job"]["seed"] == 4


@pytest.mark.parametrize(
    ("template", "prompt", "name"),
    [
        ("{model}_{Seed}_{guidance}.mp4", "x", "demo_7_3.mp4"),
        ("{prompt}", '../**a** "b": c/d?\ne {seed}', "a_b_c_d_e_{seed}.mp4"),
        ("{prompt:3}", "console", "_con.mp4"),
        ("{prompt:999}", "猫" * 500, "猫" * 53 + ".mp4"),
        ("{prompt}", "..", "video.mp4"),
    ],
)
def test_a_template_names_the_file(cli, grey_renderer, template, prompt, name):
    _, [line] = cli("generate", prompt, "--name", template, "--seed", "7", "--size", "32x32", "--fps", "24")
    assert Path(line["output"]) == Path("outputs", name).absolute()
    with av.open(line["output"]) as video:
        assert video.streams.video[0].average_rate == 24


def test_a_disk_that_is_full_at_the_end_costs_no_sampling(cli, monkeypatch):
    def write_to_full_disk(frame):
        raise OSError(errno.ENOSPC, "No space left on device")

    command = ["generate", "a red circle", "--model", "demo", "--size", "32x32", "--frames", "5", "--steps", "2"]
    with monkeypatch.context() as patch:
        patch.setattr("reelwright.output.writer.mp4_writer", lambda *arguments: nullcontext(write_to_full_disk))
        status, [line] = cli(*command)
    seed = line["job"]["seed"]
    assert (status, "No space left" in line["error"], f"--seed {seed}" in line["error"]) == (1, True, True)
    status, [line] = cli(*command, "--seed", seed)
    assert (status, "denoise" in line["seconds"]) == (0, False)


def test_a_disk_without_room_for_the_clip_is_refused_before_sampling(cli, grey_renderer):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        status, [line] = cli("generate", "x", "--format", "png", "--frames", "81")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, grey_renderer.prompts, "Free some space" in line["error"]) == (1, [], True)


def huge_archive(name):
    with zipfile.ZipFile(name, "w") as archive:
        archive.writestr("queue.json", "[]")
        archive.infolist()[0].file_size = 3 * 2**30


def long_queue(name):
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("queue.json", " " * 2**23)


@pytest.mark.parametrize(
    ("name", "content", "limit"),
    [
        ("a.json", " " * 2**23, "4 MiB"),
        ("a.zip", huge_archive, "2 GiB"),
        ("a.zip", long_queue, "4 MiB"),
        ("a.json", {"sweep": {key: list(range(1000)) for key in ("steps", "seed", "frames")}}, "10,000"),
        ("a.json", [{"sweep": {"seed": list(range(100))}}] * 101, "10,000"),
        ("a.json", {"model_type": "t2v", "repeat_generation": 10**9}, "10,000"),
        ("a.json", [{"model_type": "t2v", "repeat_generation": 9000}] * 2, "10,000"),
        ("a.txt", "! {a}=" + ",".join(['"x"'] * 1000) + "\n{a}" * 1000, "10,000"),
        ("a.json", {"prompt": "x", "size": "4096x4096"}, "8,294,400 pixels"),
        ("a.json", {"prompt": "x", "frames": 10**6}, "10001"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_input_past_a_limit_is_refused_within_a_second(cli, name, content, limit):
    content(name) if callable(content) else write(name, content)
    start = time.process_time()
    status, [line] = cli("batch", name)
    assert time.process_time() - start < 1
    assert (status, limit in line["error"]) == (1, True)
