"""Imports how VACE's inputs are prepared: what is extracted from the guide video, the mask, and the backgrounds.

These letters of `video_prompt_type` say what is done to the guide video:
    P   poses             O   aligned poses     D   depth             C   grey
    S   scribbles         E   Canny's edges     L   optical flow      M   blank what the mask marks
"""

from typing import Any

from reelwright.job.options import Job
from reelwright.resolve.control import has_onnxruntime
from reelwright.wangp.options import WangpOptions
from reelwright.wangp.report import ImportReport
from shared.errors import how_to_install

_LETTERS = "video_prompt_type"
# The job's `control` for each letter. Of two letters, the one that comes first here is used.
_CONTROLS = {"P": "pose", "O": "pose", "D": "depth", "S": "edges", "E": "edges", "C": "grey", "M": "inpaint"}
_DIFFERENCES = {"O": "the poses are not aligned to a reference", "E": "the edges are scribbles, and not Canny's"}
_FLOW = "L"
_WITHOUT_COUNTERPART = "LXYWZT|"


def extraction_keys(letters: str, has_mask: bool, given: Job, report: ImportReport) -> dict[str, Any]:
    """The job's `control`. A control video that the user gives along with the file counts as prepared."""
    usable = [letter for letter in _CONTROLS if letter in letters and (has_mask or letter != "M")]
    left_out = [
        letter for letter in letters if letter in (*_CONTROLS, *_WITHOUT_COUNTERPART) and letter not in usable[:1]
    ]
    if left_out:
        report.unsupported(_LETTERS, f'"{"".join(left_out)}" is left out: one of poses, depth, edges and grey steers.')
    if not usable:
        if _FLOW in letters and not (given.control_video or given.control):
            report.errors.append("Give a video that already shows the flow with --control-video.")
        return {}
    letter = usable[0]
    if given.control:
        return {}
    if given.control_video:
        advice = f"If it is ordinary footage, add --control {_CONTROLS[letter]}."
        report.changed(_LETTERS, f"the control video that was given is used as it is. {advice}")
        return {}
    if letter in _DIFFERENCES:
        report.changed(_LETTERS, f"{_DIFFERENCES[letter]}.")
    report.applied(_LETTERS)
    return {"control": _CONTROLS[letter]}


def mask_keys(options: WangpOptions, given: Job, report: ImportReport) -> dict[str, Any]:
    """The job's `invert_mask` and `grow_mask`. A mask that the user gives along with the file is not inverted."""
    keys: dict[str, Any] = {}
    is_inverted = "N" in options.video_prompt_type
    if is_inverted and not given.control_mask:
        keys["invert_mask"] = True
    elif is_inverted and given.invert_mask is None:
        report.changed(_LETTERS, "the mask that was given is not inverted. To invert it, add --invert-mask.")
    if pixels := options.mask_expand:
        # What is white in the file grows, which is the part that is kept if the mask is inverted.
        keys["grow_mask"] = -pixels if is_inverted else pixels
        report.changed("mask_expand", f"{pixels} is taken for pixels of the result, by which the mask's white grows.")
    return keys


def background_keys(options: WangpOptions, references: int, report: ImportReport) -> dict[str, Any]:
    """The job's `remove_background`. With K, the first reference is the scene, and with F they are all frames."""
    letters = options.video_prompt_type
    has_scene = "K" in letters
    if not options.remove_background_images_ref or (has_scene and references == 1):
        return {}
    key = "remove_background_images_ref"
    if "F" in letters:
        report.unsupported(key, "references keep their backgrounds, since some of them are frames.")
        return {}
    if not has_onnxruntime():
        report.unsupported(key, f"references keep their backgrounds. {how_to_install('onnxruntime')} to remove them.")
        return {}
    report.applied(key)
    return {"remove_background": "all-but-first" if has_scene else "all"}
