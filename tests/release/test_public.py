"""What docs/usage.md calls public. A change here breaks users. The HTTP API is pinned in tests/ui/test_sharing.py."""

import dataclasses
import inspect

import pytest
from click.testing import CliRunner

import reelwright
from reelwright import Engine, Job, WanTransformer, attention, generate, pay_attention, pay_attention_packed
from reelwright.cli.main import commands

JOB_KEYS = """
model preset prompt negative_prompt size frames steps guidance shift sampler seed image end_image video strength
continue_from control_video control_mask control_scale reference_images loras guidance_low boundary nag_scale
cfg_zero_star cfg_zero_steps skip_layers skip_span riflex window overlap window_prompts colour_match fps attention
precision quality density radial_decay dense_steps dense_layers cache cache_threshold format name model_low
seconds keep_source shots output_fps interpolator output_size upscaler audio metadata
repeat wildcards wildcard_folder svi driving_video driving_prompt
control invert_mask grow_mask remove_background
"""
MACHINE = "device output-dir download-dir model-folder model-folders vram ram offload profile graphs json"
LICENCE = "accept-licence accept-licences"
MACHINE += f" {LICENCE}"
ALIASES = "lora lora-high lora-low reference-image window-prompt no-cfg-zero-star no-riflex shot no-keep-source no-svi"
RUNNING = f"{JOB_KEYS.replace('_', '-')} {ALIASES} no-wildcards no-invert-mask {MACHINE} dry-run parallel"
SERVING = "listen server-name server-port share password open-browser process gpu attention precision dry-run"
FLAGS = {
    "": f"{SERVING} {MACHINE} version",
    "generate": f"TEXT {RUNNING} card system",
    "compare": f"TEXT {RUNNING.replace('repeat', '')} sweep",
    "batch": f"FILES {RUNNING} again skip-made sweep ray ray-workers card system",
    "doctor": f"{MACHINE} again",
    "bench": f"{MACHINE} dry-run model preset lora loras lora-high lora-low prompt image size frames steps "
    "driving-video",
    "models": "json model-folder model-folders download-dir remove dry-run",
    "download": "NAME json model-folder model-folders download-dir model precision quality device verify dry-run "
    + LICENCE,
    "presets": "json",
    "finish": "FILES output-fps interpolator output-size upscaler audio metadata fps output-dir model-folder "
    "model-folders download-dir device vram ram dry-run json",
}
SIGNATURES = {
    generate: "(job)",
    Engine: "(**settings)",
    Engine.generate: "(self, job, *, on_progress=None)",
    Engine.frames: "(self, job, *, on_progress=None)",
    Engine.plan: "(self, job, *, card=None, system=None)",
    Engine.cancel: "(self)",
    Engine.close: "(self)",
    attention.use_in_diffusers: "(transformer, mode='auto')",
    pay_attention: "(q, k, v, *, mode='sdpa', mask=None, bias=None, causal=False, window=None, q_lens=None, "
    "k_lens=None, scale=None, dropout=0.0, return_lse=False, on_fallback=None)",
    pay_attention_packed: "(q, k, v, cu_seqlens_q, cu_seqlens_k, *, mode='sdpa', causal=False, window=None, "
    "scale=None, on_fallback=None)",
    WanTransformer.from_state_dict: "(tensors, heads=None, vace_layers=None)",
    WanTransformer.forward: "(self, latents, timestep, text, clip=None, control=None, control_scale=1.0)",
}


def test_names():
    names = [
        "Cancelled",
        "Engine",
        "Job",
        "UserError",
        "WanTransformer",
        "finish",
        "generate",
        "pay_attention",
        "pay_attention_packed",
    ]
    assert reelwright.__all__ == list(reelwright._MODULES) == [getattr(reelwright, name).__name__ for name in names]
    assert attention.__all__ == ["Attend", "Attended", "Backend", "Options", "use_in_diffusers"]
    assert issubclass(reelwright.UserError, ValueError)


@pytest.mark.parametrize("function", SIGNATURES)
def test_signatures(function):
    parameters = inspect.signature(function).parameters.values()
    assert str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters])) == SIGNATURES[function]


def test_job_keys_and_result_fields(cli):
    assert set(Job.model_fields) == set(JOB_KEYS.split())
    fields = "status job output attention notices error seconds peak_vram plan density skipped_steps"
    _, [line] = cli("generate", "a", "--model", "demo", "--dry-run")
    result = inspect.signature(generate).return_annotation
    assert set(line) == {field.name for field in dataclasses.fields(result)} == set(fields.split())


def test_commands_and_flags():
    def spelt(parameter):
        names = [*parameter.opts, *parameter.secondary_opts]
        return [name[2:] if name.startswith("--") else name.upper() for name in names]

    found = {
        name: {flag for parameter in command.params for flag in spelt(parameter)}
        for name, command in {"": commands, **commands.commands}.items()
    }
    assert found == {name: set(flags.split()) for name, flags in FLAGS.items()}


def test_the_prompt_is_an_argument_or_a_flag_but_not_both(cli):
    for given in (["a boat"], ["--prompt", "a boat"]):
        _, [line] = cli("generate", *given, "--model", "demo", "--dry-run")
        assert line["job"]["prompt"] == "a boat"
    assert CliRunner().invoke(commands, ["generate", "a boat", "--prompt", "a car"]).exit_code == 2
