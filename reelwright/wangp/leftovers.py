"""Reports the settings that have no job key, where they would have changed the result."""

import reprlib
from difflib import get_close_matches
from typing import Any

from reelwright.wangp.options import WangpOptions
from reelwright.wangp.report import ImportReport

# By key: the value that switches it off (as any empty value does), and what happens here instead.
_UNSUPPORTED: dict[str, tuple[Any, str]] = {
    "apg_switch": (0, "guidance is not projected"),
    "motion_amplitude": (1, "motion is not exaggerated"),
    "self_refiner_setting": (0, "there are no refinement passes"),
    "sliding_window_trim_first_frames": (0, "no frames are trimmed"),
    "video_guide_outpainting": ("0 0 0 0", "nothing is outpainted"),
    "film_grain_intensity": (0, "no grain is added"),
    "prompt_enhancer": ("", "the prompt is used as written"),
    "replace_voice_method": ("", "no voice is replaced"),
    "audio_prompt_type": ("", "no sound steers the picture"),
    "config": ("", "the model is loaded in its usual form"),
    "sub_parallel_window_size": (0, "windows run one after another"),
}
# Unsupported settings that act only when `video_prompt_type` contains a certain letter.
# By key: the letter, the value that switches it off, and what happens here instead.
_WITH_LETTER: dict[str, tuple[str, Any, str]] = {
    "frames_positions": ("F", "", "no image is placed at a frame"),
    "keep_frames_video_guide": ("V", "", "every frame of the control video is used"),
}
# Known settings that are not reported here: they do not change the result, or they go with another that is reported.
_SILENT = """
    settings_version model model_type base_model_type model_filename type modules video_quality image_quality mode
    generation_time creation_date creation_timestamp window_no client_id lset_name help plugin_data lset_note
    keep_intermediate_sliding_windows transformer_loras_filenames transformer_loras_multipliers
    alt_scale alt_guidance_scale embedded_guidance_scale audio_guidance_scale audio_scale speakers_locations
    duration_seconds pause_seconds temperature top_p top_k model_mode custom_settings control_net_weight_alt
    image_refs_relative_size input_video_strength attention_sparsity sub_parallel_window_overlap
    override_profile override_attention sampler_solver sample_solvers min_frames_if_references
    skip_steps_cache_type skip_steps_multiplier skip_steps_start_step_perc masking_strength control_net_weight2
    self_refiner_plan self_refiner_f_uncertainty self_refiner_certain_percentage video_guide_outpainting_ratio
    film_grain_saturation postprocess_audio_prompt postprocess_audio_neg_prompt
    image_guide image_mask video_guide2 audio_guide audio_guide2 custom_guide replace_voice_sample replace_voice_sample2
"""
_KNOWN = {*_SILENT.split(), *_UNSUPPORTED, *_WITH_LETTER, *WangpOptions.model_fields}


def report_leftovers(settings: dict[str, Any], options: WangpOptions, report: ImportReport) -> None:
    """Adds each setting that is unsupported or unknown to the report, unless it is switched off."""
    rules = dict(_UNSUPPORTED)
    for key, (letter, off, instead) in _WITH_LETTER.items():
        if letter in options.video_prompt_type:
            rules[key] = (off, instead)
    if str(settings.get("video_guide_outpainting")).startswith("#"):  # outpainting is switched off
        del rules["video_guide_outpainting"]
    else:
        rules["video_guide_outpainting_ratio"] = ("", "nothing is outpainted")
    for key, value in settings.items():
        if key in rules:
            off, instead = rules[key]
            if value and value != off:
                report.unsupported(key, f"{reprlib.repr(value)} is left out, so {instead}.")
    if note := settings.get("lset_note"):
        report.changed("prompt", f"the prompt is kept as it is, without this comment on top: {note}")
    if settings.get("help"):
        report.changed("help", f"the file's advice is for WanGP: {settings['help']}")
    _report_unknown([key for key, value in settings.items() if key not in _KNOWN and value], report)


def _report_unknown(keys: list[str], report: ImportReport) -> None:
    """Reports keys that WanGP is not known to have, with a suggestion for the first ten."""
    for number, key in enumerate(keys):
        close = get_close_matches(key[:100], sorted(_KNOWN), n=1) if number < 10 else []  # matching is slow
        report.unsupported(key, "it is not a known setting." + (f' Did you mean "{close[0]}"?' if close else ""))
