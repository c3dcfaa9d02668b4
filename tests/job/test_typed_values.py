"""Paths, LoRAs and seeds, in the forms in which people type and paste them."""

import json
from pathlib import Path

import pytest
from PIL import Image

from reelwright import Job, UserError, generate
from reelwright.cli.flags import given
from reelwright.job.options import INPUTS
from reelwright.job.settings import Settings, load_settings, settings_file

PATH_KEYS = [
    *((Job, key) for key in ("model", "model_low", "preset", "loras", *INPUTS)),
    *((Settings, key) for key in ("output_dir", "download_dir", "model_folders")),
]


def brief(job):
    return [(lora.path, lora.strength, lora.expert) for lora in job.loras]


@pytest.mark.parametrize(("schema", "key"), PATH_KEYS)
def test_every_path_loses_the_quotes_that_it_was_pasted_with(schema, key):
    path = r"C:\My videos\a.png"
    for pasted in (f'"{path}"', f" '{path}' ", f"\u201c{path}\u201d"):
        assert schema.parse({key: pasted}) == schema.parse({key: path})


@pytest.mark.parametrize(("schema", "key"), PATH_KEYS)
def test_every_path_explains_a_zero_byte_and_a_single_backslash(schema, key):
    with pytest.raises(UserError, match=f"{key}.*zero byte"):
        schema.parse({key: "a\0b"})
    with pytest.raises(UserError, match=f"{key}.*a backslash starts an escape"):
        schema.parse({key: json.loads(r'"D:\new\takes"')})


@pytest.mark.parametrize("name", ["Tom's cat.png", "'90s and '00s'", 'the "best".png'])
def test_a_quote_within_a_name_stays(name):
    assert Job(image=name).image == name


def test_single_backslashes_in_the_settings_file_are_explained():
    settings_file().parent.mkdir(parents=True)
    settings_file().write_text(r'{"output_dir":"D:\new\takes"}')
    with pytest.raises(UserError, match=r"settings\.json.*backslash"):
        load_settings()


def test_a_quoted_path_in_a_file_starts_beside_that_file(cli):
    Path("work").mkdir()
    Image.new("RGB", (64, 64)).save("work/a b.png")
    Path("work/look.json").write_text('{"steps": 3}')
    Path("work/jobs.json").write_text(json.dumps({"prompt": "a", "image": '"a b.png"', "preset": "'look.json'"}))
    _, [line] = cli("batch", "work/jobs.json", "--dry-run")
    assert (line["job"]["image"], line["job"]["steps"]) == (str(Path("work/a b.png").absolute()), 3)


@pytest.mark.parametrize(
    ("written", "entries"),
    [
        ("wink:1;0", [("wink", 1, "high")]),
        ("wink:0;0.8", [("wink", 0.8, "low")]),
        ("wink:1; -.5", [("wink", 1, "high"), ("wink", -0.5, "low")]),
        ("wink:0;0", [("wink", 0, None)]),
        ({"path": "wink", "strength": "1;0"}, [("wink", 1, "high")]),
        (r"D:\a;b\1.safetensors", [(r"D:\a;b\1.safetensors", 1, None)]),
        (r"D:\wink.safetensors:1;0", [(r"D:\wink.safetensors", 1, "high")]),
        (r'"D:\a b.safetensors":0.8', [(r"D:\a b.safetensors", 0.8, None)]),
        (r'"D:\a b.safetensors:0;1"', [(r"D:\a b.safetensors", 1, "low")]),
    ],
)
def test_a_strength_for_each_expert(written, entries):
    assert brief(Job(loras=written)) == entries


@pytest.mark.parametrize("written", ["x:0;1;0", "x:1,0.5;0", "x:1;", {"path": "x", "strength": "1;0", "expert": "low"}])
def test_a_strength_that_does_not_suit_two_experts_is_refused(written):
    with pytest.raises(UserError, match=r"loras: The strength.*one number"):
        Job.parse({"loras": written})


def test_the_experts_flags_are_entries_of_loras():
    flags = {"loras": ("style",), "lora_high": (r"C:\a.sft:0.8", "b"), "lora_low": ("c:1,0.5",)}
    expected = [("style", 1, None), (r"C:\a.sft", 0.8, "high"), ("b", 1, "high"), ("c", (1, 0.5), "low")]
    assert brief(Job.parse(given(flags, Job))) == expected
    assert given(flags, Settings) == {}


def test_seed_minus_one_draws_a_seed_even_over_a_stated_one(cli):
    Path("fixed.json").write_text('{"seed": 5}')
    Path("jobs.json").write_text(json.dumps([{"prompt": "a", "preset": "fixed.json", "seed": -1}] * 2))
    Path("stated.json").write_text(json.dumps([{"prompt": "a", "seed": 5}] * 2))
    lines = cli("batch", "jobs.json", "--dry-run")[1] + cli("batch", "stated.json", "--seed", -1, "--dry-run")[1]
    assert len({line["job"]["seed"] for line in lines} - {-1, 5}) == 4


def test_guidance_may_be_a_list_over_the_steps(cli):
    for typed, value in {"3.5,1,1,1": [3.5, 1, 1, 1], "2,2,2": 2, "2.5": 2.5}.items():
        _, [line] = cli("generate", "a", "--guidance", typed, "--dry-run")
        assert line["job"]["guidance"] == value
    for typed, message in {"3,5": "Write 3.5, or 3.0,5.0", "1,1,200": "0 to 100", "high": "0 to 100"}.items():
        with pytest.raises(UserError, match=f"^guidance: .*{message}"):
            Job.parse({"guidance": typed})


@pytest.mark.parametrize("job", [{"prompt": "a"}, "a red circle", None])
def test_generate_takes_only_a_job(job):
    with pytest.raises(UserError, match="Expected a Job"):
        generate(job)
