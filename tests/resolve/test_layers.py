"""How a model's defaults, the saved settings, presets and repeated flags add up to one valid job."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from reelwright import Job, UserError
from reelwright.catalogue.definition import bundled_files
from reelwright.catalogue.model import find_model
from reelwright.cli.main import commands
from reelwright.job.settings import Settings, save_settings
from reelwright.job.values import MAX_FRAMES, MAX_PIXELS, MAX_SEED, MAX_SIDE, MAX_WINDOW
from reelwright.output import read_job
from reelwright.plan.schedule import phases_of
from reelwright.resolve.options import resolve
from reelwright.runner import Runner
from tests.option_cases import TRIED, needed_inputs, write_inputs

STACK = ["lightning-t2v", "portrait"]


def write(name, values):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(json.dumps(values))
    return name


def prepare(**options):
    return Runner(Settings(device="cpu")).prepare(Job.parse({"prompt": "a", "model": "demo"} | options))


def test_presets_stack_from_flags_files_and_python(cli):
    flags = ["--dry-run", "--seed", 1, "--ram", 512]
    _, [from_flags] = cli("generate", "a", "--preset", STACK[0], "--preset", STACK[1], *flags)
    _, [from_a_file] = cli("batch", write("jobs.json", {"prompt": "a", "preset": STACK}), *flags)
    job, _, _ = resolve(Job(prompt="a", preset=STACK, seed=1), Settings(), "cpu", find_model)
    assert from_flags["job"] == from_a_file["job"] == job.model_dump(mode="json")
    assert (job.model, job.steps, job.size, len(job.loras)) == ("wan2.2-t2v-a14b", 4, "480x832", 2)


def test_the_later_preset_wins_and_each_lies_beside_its_batch_file(cli):
    write("work/a.json", {"steps": 3, "shift": 2})
    write("work/b.json", {"steps": 5, "guidance": 2})
    jobs = [{"prompt": "a", "preset": names} for names in (["a.json", "b.json"], ["b.json", "a.json"])]
    _, lines = cli("batch", write("work/jobs.json", jobs), "--dry-run")
    assert [[line["job"][key] for key in ("steps", "shift", "guidance")] for line in lines] == [[5, 2, 2], [3, 2, 2]]


def test_presets_that_name_different_models_get_a_notice(cli):
    _, [line] = cli("generate", "a", "--preset", "fastwan", "--preset", "720p", "--dry-run", "--ram", 512)
    assert "preset is used only in part: they name different models, and wan2.1-t2v-14b runs." in line["notices"]


def test_one_preset_stays_text_and_the_record_of_several_opens(cli, grey_renderer):
    assert Job(preset=["draft"]).preset == Job(preset="draft").preset == "draft"
    _, [line] = cli("generate", "a", "--preset", "draft", "--preset", "exact", "--frames", 5)
    assert (read_job(Path(line["output"])).quality, line["job"]["preset"]) == ("exact", ["draft", "exact"])


@pytest.mark.parametrize("preset", ["", 5, [["draft"]], ["draft"] * 17])
def test_what_is_no_list_of_presets_is_refused(preset):
    with pytest.raises(UserError, match=r"^preset: Give a preset's name"):
        Job.parse({"preset": preset})


@pytest.mark.parametrize(
    ("arguments", "flag"),
    [
        ("generate a --seed 1 --seed=2", "--seed"),
        ("generate a --riflex --no-riflex", "--riflex"),
        ("batch jobs.txt --output-dir a --output-dir b", "--output-dir"),
        ("--process jobs.txt --vram 4 --vram 8", "--vram"),
        ("generate --preset draft --preset exact --window-prompt a --window-prompts a", None),
    ],
)
def test_a_repeated_flag_gets_a_notice_unless_it_takes_a_list(arguments, flag):
    Path("jobs.txt").write_text("a")
    result = CliRunner().invoke(commands, [*arguments.split(), "--dry-run", "--device", "cpu"])
    assert result.exit_code == 0
    notices = [line for line in result.stderr.splitlines() if "times" in line]
    assert notices == ([f"Notice: {flag} is given 2 times, and only the last counts."] if flag else [])


def test_a_batch_file_may_be_pasted_with_its_quotes(cli):
    assert cli("batch", f'"{write("my jobs.json", {"prompt": "a"})}"', "--dry-run")[0] == 0


def test_window_prompts_need_no_prompt(cli, grey_renderer):
    _, [line] = cli("generate", "--window-prompt", "a red circle", "--window-prompt", "a cat", "--frames", 33)
    assert "red" in Path(line["output"]).name
    notices = " ".join(line["notices"])
    assert "does not know: cat" in notices
    assert "prompt" not in notices


@pytest.mark.parametrize("where", [["--device", "cpu"], ["--card", "rtx4070"]])
def test_a_definitions_defaults_count_until_a_setting_is_saved(where):
    write("tuned.json", {"base": "demo", "defaults": {"precision": "bf16", "attention": "sdpa", "seed": 5}})

    def planned(*flags):
        arguments = ["generate", "a", "--model", "tuned.json", "--dry-run", "--json", *where, *flags]
        line = json.loads(CliRunner().invoke(commands, arguments).stdout)
        return [line["job"][key] for key in ("precision", "attention", "seed")], " ".join(line["notices"])

    save_settings(output_dir="clips")
    assert planned()[0] == ["bf16", "sdpa", 5]
    save_settings(precision="auto")
    values, notices = planned()
    assert values == ["auto", "sdpa", 5]
    assert 'The saved precision "auto" overrides "bf16"' in notices
    assert planned("--precision", "fp32", "--seed", "6")[0] == ["fp32", "sdpa", 6]


def test_a_default_that_a_definition_cannot_set_gets_a_notice():
    task = prepare(model=write("tuned.json", {"base": "demo", "defaults": {"preset": "draft"}}))
    assert task.job.preset is None
    assert any(notice.startswith("defaults.preset") for notice in task.notices)


def test_a_boundary_that_is_a_share_is_refused():
    with pytest.raises(UserError, match="Write 875"):
        prepare(model="wan2.2-t2v-a14b", boundary=0.875)


def test_first_steps_are_counted_from_the_first_that_runs():
    write_inputs(8)
    restyle = {"video": "first.mp4", "steps": 20, "strength": 0.5}
    [phase] = phases_of(prepare(**restyle, cfg_zero_steps=2).job)
    assert [step.index for step in phase.steps if step.zero] == [10, 11]
    assert prepare(**restyle, attention="sol").plan.workload.approximations.sparsity.dense_steps == 2
    for key, message in {"cfg_zero_steps": "all 10 steps", "dense_steps": "none of the 10 steps"}.items():
        with pytest.raises(UserError, match=message):
            prepare(**restyle, attention="sol", **{key: 10})


def test_more_loras_in_all_than_a_job_may_have_are_refused():
    write_inputs(1536)
    for index in range(33):
        Path(f"{index}.safetensors").hardlink_to("style.safetensors")
    names = [f"{index}.safetensors" for index in range(33)]
    with pytest.raises(UserError, match="33 in all"):
        prepare(model="wan2.1-t2v-1.3b", preset=write("many.json", {"loras": names[:20]}), loras=names[20:])


def near(limit):
    return st.integers(1, limit) | st.integers(limit - 40, limit)


SIZES = near(MAX_SIDE).flatmap(lambda width: near(min(MAX_SIDE, MAX_PIXELS // width)).map(f"{width}x{{}}".format))
AT_THE_LIMITS = {"frames": near(MAX_FRAMES), "window": near(MAX_WINDOW), "overlap": near(MAX_WINDOW)}
AT_THE_LIMITS |= {"size": SIZES, "seed": st.integers(-1, MAX_SEED)}


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@example("wan2.1-t2v-1.3b", (16, 4), {"size": "4090x2027"}, set())
@example("wan2.2-ti2v-5b", (112, 6), {"size": "4096x100", "frames": MAX_FRAMES, "window": MAX_WINDOW}, set())
@given(
    st.sampled_from([id for id in bundled_files() if id.startswith("wan")]),
    st.sampled_from([(16, 4), (32, 4), (112, 6), (48, 12)]),
    st.fixed_dictionaries({}, optional=AT_THE_LIMITS),
    st.sets(st.sampled_from(sorted(set(TRIED) - {"model", "loras"})), max_size=4),
)
def test_every_resolved_job_is_a_valid_job_that_resolves_to_itself(base, multiples, options, keys):
    if not Path("first.png").exists():
        write_inputs(8)
    model = write("tuned.json", {"base": base, "size_multiple": multiples[0], "frame_multiple": multiples[1]})
    asked = {"model": model, "prompt": "a"} | needed_inputs(find_model(base).spec.traits)
    try:
        job, _, _ = resolve(
            Job.parse(asked | {key: TRIED[key] for key in keys} | options), Settings(), "cpu", find_model
        )
    except UserError:
        assert keys or options.keys() - {"size", "seed"}
        return
    record = Job.parse(json.loads(job.model_dump_json()))
    assert resolve(record, Settings(), "cpu", find_model)[0] == job


@pytest.mark.parametrize(("model", "low"), [("wan2.2-t2v-a14b", "none"), ("demo", None)])
def test_model_low_goes_with_the_model_that_it_came_with(cli, model, low):
    alone = {"prompt": "a", "model": "wan2.2-t2v-a14b", "model_low": "none"}
    commands_that_name_it = [
        ["batch", write("job.json", alone), "--model", model],
        ["batch", write("jobs.json", alone | {"jobs": [{"model": model}]})],
        ["generate", "--preset", "job.json", "--model", model],
    ]
    for command in commands_that_name_it:
        _, [line] = cli(*command, "--dry-run", "--ram", 512)
        assert (line["job"]["model"], line["job"]["model_low"]) == (model, low)
        assert not [notice for notice in line["notices"] if notice.startswith("model_low")]
