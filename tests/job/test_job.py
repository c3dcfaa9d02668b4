import json
from pathlib import Path

import pytest

from reelwright import Job, UserError
from reelwright.catalogue.model import find_model
from reelwright.job.settings import Settings, load_settings, save_settings, settings_file
from reelwright.resolve.options import resolve
from reelwright.runner import Runner


def resolved(device="cpu", settings=None, **options):
    job, _, notices = resolve(Job(**{"prompt": "a red circle"} | options), settings or Settings(), device, find_model)
    return job, " ".join(notices)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"promt": "x"}, 'Did you mean "prompt"'),
        ({"sampler": "eular"}, 'Did you mean "euler"'),
        ({"attention": "Chipmunk"}, '"chipmunk" is not offered: .*kernel'),
        ({"guidance": float("nan")}, "guidance.*finite"),
        ({"shift": "inf"}, "shift.*finite"),
        ({"steps": 0}, "steps.*1"),
        ({"steps": 2.5}, "steps.*integer"),
        ({"steps": True}, "steps cannot be true"),
        ({"frames": 10**9}, "frames.*10001"),
        ({"seed": -2}, "seed"),
        ({"size": "big"}, "like 832x480"),
        ({"size": "0x16"}, "out of range"),
        ({"size": "4096x4096"}, "8,294,400 pixels"),
        ({"prompt": "x" * 10_001}, "prompt.*10000"),
        ({"prompt": "\ud800"}, "prompt"),
        ({"model": " "}, "model"),
    ],
)
def test_bad_values_are_explained(values, message):
    with pytest.raises(UserError, match=message):
        Job.parse(values)


def test_values_are_taken_as_people_type_them():
    typed = Job(size=" 832 X 480", sampler="UniPC", precision="BF16 ", attention="SDPA", format="PNG", steps="4")
    assert typed == Job(size="832x480", sampler="unipc", precision="bf16", attention="sdpa", format="png", steps=4)
    assert (typed.width, typed.height) == (832, 480)


def test_each_layer_wins_over_the_one_before():
    Path("mine.json").write_text(json.dumps({"precision": "fp32", "steps": 7, "shift": 2}))
    job, _ = resolved(settings=Settings(attention="sdpa", precision="bf16"), preset="mine.json", shift=9, guidance=0)
    assert (job.frames, job.attention, job.precision, job.steps, job.shift) == (17, "sdpa", "fp32", 7, 9)
    assert job.guidance == 0


@pytest.mark.parametrize(
    ("device", "model"), [("cpu", "demo"), ("cuda:0", "wan2.1-t2v-1.3b"), ("mps", "wan2.1-t2v-1.3b")]
)
def test_the_default_model_suits_the_device(device, model):
    job, notices = resolved(device)
    assert job.model == model
    assert "No model was named" in notices


def test_an_empty_negative_prompt_is_the_official_one():
    job, _ = resolved(model="WAN2.1-T2V-1.3B", negative_prompt="  ")
    assert job.negative_prompt.startswith("色调艳丽")
    assert (job.size, job.frames, job.steps, job.guidance, job.shift) == ("832x480", 81, 50, 5, 5)


def test_an_unset_seed_is_drawn_and_zero_is_kept():
    assert len({resolved()[0].seed for _ in range(3)}) > 1
    assert resolved(seed=0)[0].seed == 0


def test_size_and_frames_snap_with_a_notice():
    job, notices = resolved(model="wan2.1-t2v-14b", size="854x3", frames=80)
    assert (job.size, job.frames) == ("848x16", 81)
    assert "854x3 became 848x16" in notices
    assert "80 became 81" in notices


def test_the_demo_is_labelled_and_lists_its_words():
    assert "does not know" not in resolved(prompt="A Red circle, moving LEFT!")[1]
    notices = resolved(prompt="a purple cat")[1]
    assert "does not know: purple, cat" in notices
    assert "triangle" in notices
    assert "not Wan's" in notices


def test_a_blank_prompt_is_refused():
    with pytest.raises(UserError, match="no prompt"):
        resolved(prompt=" \n")


def test_saved_settings_reach_the_next_run():
    save_settings(attention="SDPA")
    save_settings(device="CPU")
    assert json.loads(settings_file().read_text()) == {"version": 1, "attention": "sdpa", "device": "cpu"}
    assert Runner().prepare(Job(prompt="x")).job.attention == "sdpa"


@pytest.mark.parametrize(("text", "message"), [("{oops", "not valid JSON"), ('{"version": 2}', "Update Reelwright")])
def test_unreadable_settings_are_reported_and_kept(text, message):
    save_settings()
    settings_file().write_text(text)
    for action in (load_settings, save_settings):
        with pytest.raises(UserError, match=f"settings.json.*{message}"):
            action()
    assert settings_file().read_text() == text
