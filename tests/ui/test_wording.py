"""Messages on the page name its controls, never a flag or a job's key."""

import ast
import re

import pytest
from processes import ROOT

from reelwright.resolve.sound import resolve_sound
from reelwright.ui.wording import on_page
from shared.media.sound_track import Segment

# The code whose messages a job from the page can meet.
FOLDERS = ["catalogue", "control", "finishing", "output", "render", "resolve", "wangp"]
FILES = ["runner.py", "plan/fitting.py", "plan/planner.py", "plan/approximations.py", "plan/unused.py"]
REWORDED_WITH_THEIR_SENTENCE = ("--accept-licence", "--dry-run", "--card")


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("demo takes no end_image. Remove it.", "demo takes no End image. Remove it."),
        (
            "It needs an image to start from. Give image, or a video as continue_from.",
            "It needs an image to start from. Give Start image, or a video as Video to extend.",
        ),
        ("The nearest that fits is --size 64x64 or --frames 5.", "The nearest that fits is Size 64x64 or Frames 5."),
        ("steps: Input should be less than or equal to 1000, not '5000'.", "Steps: Give at most 1000, not '5000'."),
        (
            "No hub. Or use files that you have, with --model-folder or --model FOLDER, or try --model demo, which "
            "needs no download.",
            "No hub. Or add a folder of files that you have on the Models tab, or choose the demo, which needs no "
            "download.",
        ),
        ('image: "end_image --seed.png" is damaged.', 'Start image: "end_image --seed.png" is damaged.'),
        ("Put it in /home/ann/model_low/ or end_image.png", "Put it in /home/ann/model_low/ or end_image.png"),
        ("skip_span.1 is missing.", "Skip span, value 2 is missing."),
        ("loras.0.strength: Give a finite number.", "LoRA 1, strength: Give a finite number."),
        ("WanGP settings applied: negative_prompt, seed.", "WanGP settings applied: negative_prompt, seed."),
    ],
)
def test_a_message_names_the_controls_and_leaves_the_users_text(message, shown):
    assert on_page(message) == shown


def test_a_silent_input_is_not_blamed_on_a_choice_of_sound():
    _, [notice] = resolve_sound("source", [Segment(1.0)], "mp4")
    assert on_page(notice) == "No input video has sound, so the clip is silent."


def test_every_flag_in_a_message_has_a_control():
    source = ROOT / "reelwright"
    paths = [*(path for folder in FOLDERS for path in (source / folder).glob("*.py")), *map(source.joinpath, FILES)]
    texts = []
    for path in paths:
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        texts += [str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    flags = {flag for text in texts for flag in re.findall(r"(?<![\w-])--[a-z][a-z-]+[a-z]", text)}
    assert len(flags) > 15
    assert {flag for flag in flags if "--" in on_page(f"Use {flag} now.")} <= set(REWORDED_WITH_THEIR_SENTENCE)
