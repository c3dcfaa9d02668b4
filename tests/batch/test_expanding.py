"""Repeats, sweeps, and jobs that take an earlier job's video."""

import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from reelwright import Job, UserError, generate
from reelwright.catalogue.model import find_model
from reelwright.cli.main import commands
from shared.media.inputs import count_frames
from tests.batch.test_batch import SMALL, column, write
from tests.option_cases import write_inputs


def names(lines):
    return [Path(line["output"]).name for line in lines]


def test_repeat_counts_up_from_a_seed_or_draws_each(cli, grey_renderer):
    _, lines = cli("generate", "a", "--repeat", 3, "--seed", 7, "--size", "32x32", "--name", "boat")
    assert (column(lines, "seed"), names(lines)) == ([7, 8, 9], [f"boat_repeat-{number}.mp4" for number in (1, 2, 3)])
    write("many.json", {"repeat": 3})
    assert len(set(column(cli("generate", "a", "--preset", "many.json", "--dry-run")[1], "seed"))) == 3
    with pytest.raises(UserError, match="repeat asks for 2 videos"):
        generate(Job(prompt="a", model="demo", repeat=2))


def test_each_repeat_of_a_sweep_keeps_its_own_seed_through_reruns(cli, grey_renderer):
    jobs = write("a.json", SMALL | {"prompt": "a", "repeat": 2, "sweep": {"steps": [2, 3]}})
    _, first = cli("batch", jobs)
    seeds = column(first, "seed")
    assert seeds[:2] == seeds[2:] != seeds[1::-1]
    for line in first:
        Path(line["output"]).unlink()
        _, again = cli("batch", jobs)
        assert (column(again, "seed"), column(again, "status").count("done")) == (seeds, 1)
    assert column(cli("batch", jobs, "--repeat", 3)[1], "status") == ["skipped", "skipped", "done"] * 2


def test_sweep_flags_multiply_any_source_and_show_in_names_and_plans(cli, grey_renderer):
    flags = [
        write("a.txt", "one\ntwo"),
        "--size",
        "32x32",
        "--sweep",
        "Steps=2,3,",
        "--sweep",
        'negative-prompt="x, y",z',
    ]
    _, lines = cli("batch", *flags, "--dry-run")
    wanted = [(prompt, steps, text) for prompt in ("one", "two") for steps in (2, 3) for text in ("x, y", "z")]
    assert [(line["job"]["prompt"], line["job"]["steps"], line["job"]["negative_prompt"]) for line in lines] == wanted
    assert [len(set(column(part, "seed"))) for part in (lines[:4], lines[4:], lines)] == [1, 1, 2]
    assert lines[0]["plan"].startswith("Varies: steps 2, negative_prompt x, y\n")
    assert re.fullmatch(r"\d{8}-\d{6}_one_steps-2_negative_prompt-z.mp4", names(cli("batch", *flags)[1])[1])
    assert names(cli("batch", *flags, "--name", "{prompt}{steps}.mp4")[1])[1] == "one2_negative_prompt-z.mp4"


def test_a_name_beside_a_files_own_sweep_stays_as_it_is(cli, grey_renderer):
    jobs = write("a.json", SMALL | {"prompt": "a", "name": "boat", "sweep": {"steps": [2, 3]}})
    assert names(cli("batch", jobs)[1]) == ["boat.mp4", "boat(2).mp4"]


def test_one_loras_strength_is_swept_wherever_it_is_named(cli):
    write_inputs(find_model("demo").spec.config.dim)
    Path("Ink_v2.safetensors").write_bytes(Path("style.safetensors").read_bytes())
    write("look.json", {"loras": ["Ink_v2.safetensors:0.3"]})
    common = 'prompt = "a"\npreset = "look.json"\nloras = ["style.safetensors:0.9"]\n'

    def strengths(text, *flags):
        lines = cli("batch", write("a.toml", common + text), *flags, "--dry-run")[1]
        return [
            line["error"] or {Path(lora["path"]).stem: lora["strength"] for lora in line["job"]["loras"]}
            for line in lines
        ]

    swept = [{"Ink_v2": strength, "style": 0.9} for strength in (0.5, 1)]
    assert strengths("", "--sweep", "loras.ink=0.5,1") == strengths("", "--sweep", "lora.1=0.5,1") == swept
    assert strengths("[sweep]\nloras.Ink_v2 = [0.5, 1]") == swept
    assert strengths("", "--sweep", "loras.style=0") == [{"Ink_v2": 0.3, "style": 0}]
    assert "loras.1 (ink_v2.safetensors), loras.2 (style.safetensors)" in strengths("", "--sweep", "loras.wink=1")[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--sweep", "stesp=1,2"], 'Did you mean "steps"'),
        (["--sweep", "steps"], "lists no values"),
        (["--sweep", "steps=4,x"], "'x'"),
        (["--sweep", "steps=[4,"], "not a list"),
        (["--sweep", "frames=5,9", "--seconds", "1"], "given twice"),
        (["--sweep", "seed=1,2", "--repeat", "2"], "both choose the seeds"),
        ([f"--sweep={key}={list(range(1, 30))}" for key in ("steps", "seed", "frames")], "10,000"),
    ],
)
def test_a_bad_sweep_runs_nothing(cli, flags, message):
    status, lines = cli("batch", write("a.txt", "a"), *flags)
    assert (status, all(message in line["error"] for line in lines)) == (1, True)


CHAIN = [
    {"prompt": "first", "name": "opening"},
    {"prompt": "second", "continue_from": "job:previous", "keep_source": True, "frames": 9},
    {"prompt": "third", "video": "JOB:Opening"},
]


def test_a_job_takes_an_earlier_jobs_video_and_a_rerun_skips_both(cli, grey_renderer):
    jobs = write("a.json", SMALL | {"jobs": CHAIN})
    status, planned = cli("batch", jobs, "--dry-run")
    assert (status, planned[1]["job"]["continue_from"]) == (0, "the earlier job's video")
    assert not Path("outputs").exists()
    status, lines = cli("batch", jobs)
    assert (status, lines[1]["job"]["continue_from"], lines[2]["job"]["video"]) == (0, *[lines[0]["output"]] * 2)
    assert count_frames(lines[1]["output"], lines[1]["job"]["fps"]) == 5 + 9 - lines[1]["job"]["overlap"]
    renamed = Path(lines[0]["output"]).rename("outputs/renamed.mp4").absolute()
    assert column(cli("batch", jobs)[1], "status") == ["skipped"] * 3
    Path(lines[2]["output"]).unlink()
    _, lines = cli("batch", jobs)
    assert (column(lines, "status"), lines[2]["job"]["video"]) == (["skipped", "skipped", "done"], str(renamed))
    renamed.unlink()  # with a new seed it is another video
    assert column(cli("batch", jobs)[1], "status") == ["done"] * 3


def test_a_chain_is_followed_once_for_each_swept_value(cli, grey_renderer):
    sheet = write("a.csv", "prompt,continue from,name\nfirst,,a\nsecond,job:previous,b\nthird,job:previous,c")
    _, lines = cli("batch", sheet, "--size", "32x32", "--frames", 9, "--sweep", "seed=1,2")
    sources = [line["job"]["continue_from"] and Path(line["job"]["continue_from"]).stem for line in lines]
    assert names(lines) == [f"{name}_seed-{seed}.mp4" for name in "abc" for seed in (1, 2)]
    assert sources == [None, None, "a_seed-1", "a_seed-2", "b_seed-1", "b_seed-2"]


def test_a_failure_fails_the_jobs_that_need_its_video(cli, grey_renderer):
    grey_renderer.faults["first"] = RuntimeError("once")
    _, lines = cli("batch", write("a.json", SMALL | {"jobs": [*CHAIN[:2], {"prompt": "other"}]}))
    assert (grey_renderer.prompts, "has failed" in lines[2]["error"]) == (["first", "other"], True)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({}, {"video": "job:later"}, "no earlier job"),
        ({}, {"image": "job:previous"}, "use continue_from"),
        ({}, {"control_video": "job:previous"}, "takes no control_video"),
        ({"steps": 0}, {"video": "job:previous"}, "is invalid"),
        ({"name": "a"}, {"video": "job:previous", "continue_from": "job:a"}, "the limit is one"),
    ],
)
def test_a_bad_link_shows_in_a_dry_run(cli, first, second, message):
    jobs = write("a.json", SMALL | {"prompt": "a", "jobs": [first, second, {"name": "later"}]})
    assert message in cli("batch", jobs, "--dry-run")[1][1]["error"]


def test_a_dry_run_ends_in_a_summary_that_counts_a_download_once():
    def summary(*entries):
        jobs = write("a.json", {"model": "wan2.1-t2v-1.3b", "prompt": "a", "jobs": list(entries)})
        result = CliRunner().invoke(commands, ["batch", str(jobs), "--dry-run", "--card", "rtx4070", "--json"])
        return [json.loads(line) for line in result.stdout.splitlines()], result.stderr.splitlines()[-4:]

    def seconds(text):
        hours, minutes, seconds = map(int, re.search(r"(\d+):(\d\d):(\d\d)", text).groups())
        return (hours * 60 + minutes) * 60 + seconds

    lines, [counts, invalid, download, time] = summary({"repeat": 3}, {"steps": 0})
    assert (counts, invalid) == ("1 failed, 3 planned.", f"Invalid: {lines[3]['error']}")
    assert f"a download of {download.removeprefix('Download: ')[:-1]} into" in " ".join(lines[0]["notices"])
    assert seconds(time) == pytest.approx(3 * seconds(lines[0]["plan"]), abs=3)
