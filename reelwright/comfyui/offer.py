"""Picks the prompt, seed, size and length out of a workflow, where they are plain.

A value is plain if it is typed into the workflow, not computed by a node, and all samplers agree on it.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reelwright.comfyui.files import find_workflow
from reelwright.comfyui.graph import Graph, Node, read_graph
from reelwright.job.options import Job
from shared.errors import UserError

_NAMES = {"prompt": "prompt", "seed": "seed", "size": "size", "frames": "length"}  # by job key
# The inputs along which a sampler gets its prompt, and its empty video. Other nodes may lie on the way.
_PROMPT_INPUTS = ("guider", "positive", "text_embeds", "original_text_embeds")
_VIDEO_INPUTS = ("latent_image", "image_embeds", "embeds")
_PROMPT_OF_ENCODER = {
    "CLIPTextEncode": "text",
    "WanVideoTextEncode": "positive_prompt",
    "WanVideoTextEncodeCached": "positive_prompt",
}
_MOST_SAMPLERS = 100


@dataclass(frozen=True)
class Offer:
    """The values of one of ComfyUI's workflows that a job can take."""

    job: Job

    @property
    def notice(self) -> str:
        """Says what is taken from the workflow, and what is not."""
        taken = [name for key, name in _NAMES.items() if key in self.job.given()]
        unclear = [name for name in _NAMES.values() if name not in taken]
        text = f"This is a ComfyUI workflow. Taken from it: {', '.join(taken) or 'nothing'}."
        if unclear:
            text += f" Not plain in it: {', '.join(unclear)}."
        return (
            f"{text} Its model, LoRAs, steps, guidance, negative prompt, images and other nodes are left out, so the "
            "video will not be ComfyUI's."
        )

    @property
    def refusal(self) -> str:
        """The error for a workflow that is given as if it were a job."""
        text = "This is a ComfyUI workflow, which Reelwright does not run."
        if not (values := self.job.given()):
            return f"{text} No prompt, seed, size or length is plain in it. Write them into a job file."
        return (
            f"{text} These values are plain in it: {json.dumps(values, ensure_ascii=False)}. Add --model, or a "
            "--preset with a model, to make a video from them alone, or save them as a job file."
        )


def read_offer(path: Path) -> Offer | None:
    """What a file of ComfyUI's offers, or None for any other file."""
    if not (workflow := find_workflow(path)):
        return None
    graph = read_graph(workflow)
    samplers = [node for node in graph.nodes.values() if _is_sampler(node)]
    if len(samplers) > _MOST_SAMPLERS:
        return Offer(Job())
    videos = [graph.upstream(sampler, _VIDEO_INPUTS)[-1] for sampler in samplers]
    candidates: dict[str, list[Any]] = {
        "prompt": [_prompt(graph, sampler) for sampler in samplers],
        "seed": [_seed(graph, sampler) for sampler in samplers if _draws_noise(graph, sampler)],
        "size": [_size(graph, video) for video in videos],
        "frames": [_whole_number(graph, video, "length", "num_frames") for video in videos],
    }
    job = Job()
    for key, values in candidates.items():
        if len(set(values)) == 1:
            with suppress(UserError):  # a value past our limits is not offered
                job = Job.parse(job.given() | {key: values[0]})
    return Offer(job)


def _is_sampler(node: Node) -> bool:
    return "sampler" in node.type.lower() and any(name in node.inputs for name in _VIDEO_INPUTS)


def _prompt(graph: Graph, sampler: Node) -> str | None:
    encoder = graph.upstream(sampler, _PROMPT_INPUTS)[-1]
    text = graph.input(encoder, _PROMPT_OF_ENCODER[encoder.type]) if encoder.type in _PROMPT_OF_ENCODER else None
    return (text.strip() or None) if isinstance(text, str) else None


def _draws_noise(graph: Graph, sampler: Node) -> bool:
    """Whether the sampler's seed counts. That of the low-noise expert's sampler, which only carries on, does not."""
    if sampler.type.startswith("WanVideo"):
        before = graph.input(sampler, "samples")
        return not (isinstance(before, Node) and _is_sampler(before))
    noise = graph.upstream(sampler, ("noise",))[-1]
    return noise.type != "DisableNoise" and graph.input(sampler, "add_noise") not in ("disable", False)


def _seed(graph: Graph, sampler: Node) -> int | None:
    seed = _whole_number(graph, graph.upstream(sampler, ("noise",))[-1], "seed", "noise_seed")
    return seed if seed is not None and seed >= 0 else None  # some nodes write -1 for a seed that they draw


def _size(graph: Graph, video: Node) -> str | None:
    """The size of an empty video. A node without a length makes a still image, whose size would not suit Wan."""
    width = _whole_number(graph, video, "width")
    height = _whole_number(graph, video, "height")
    has_length = "length" in video.inputs or "num_frames" in video.inputs
    return f"{width}x{height}" if width and height and has_length else None


def _whole_number(graph: Graph, node: Node, *names: str) -> int | None:
    """The node's input of one of these names, if it is a plain whole number."""
    values: list[Any] = [graph.input(node, name) for name in names]
    return next((value for value in values if type(value) is int), None)
