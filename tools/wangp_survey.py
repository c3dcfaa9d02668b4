"""Plans every file in WanGP's defaults/ and profiles/, and compares each plan with what the file states.

    python -m tools.wangp_survey ~/Wan2GP

Only JSON files are read. They are copied into a temporary installation, whose weights and LoRAs are stand-ins: real
headers over empty, sparse files. The expected values are worked out here, without the importer.
The exit status is 1 if any plan differs from its file in silence, or is on another model.
"""

import gzip
import json
import math
import os
import shutil
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

from reelwright.batch.read import read_source
from reelwright.job.options import Job, ResolvedJob
from reelwright.job.settings import Settings
from reelwright.plan.schedule import phases_of
from reelwright.runner import Runner
from shared.errors import UserError
from shared.media.video import write_mp4

MANIFESTS = Path(__file__).parents[1] / "tests" / "data" / "manifests"
# Our model for each of WanGP's stock definitions.
STOCK = {
    "t2v": "wan2.1-t2v-14b",
    "t2v_1.3B": "wan2.1-t2v-1.3b",
    "i2v": "wan2.1-i2v-14b-480p",
    "i2v_720p": "wan2.1-i2v-14b-720p",
    "flf2v_720p": "wan2.1-flf2v-14b",
    "t2v_2_2": "wan2.2-t2v-a14b",
    "i2v_2_2": "wan2.2-i2v-a14b",
    "i2v_2_2_svi2pro": "wan2.2-i2v-a14b",
    "ti2v_2_2": "wan2.2-ti2v-5b",
    "vace_1.3B": "wan2.1-vace-1.3b",
    "vace_14B": "wan2.1-vace-14b",
    "vace_fun_14B_2_2": "wan2.2-fun-vace-a14b",
    "fun_inp": "wan2.1-fun-inp-14b",
    "fun_inp_1.3B": "wan2.1-fun-inp-1.3b",
    "animate2": "wan2.2-animate2-14b",
    "animate2_distilled": "wan2.2-animate2-14b-distilled",
}
# For a model that has no manifest: the model whose tensor shapes stand in for its own.
SHAPES_LIKE = {"wan2.2-fun-vace-a14b": "wan2.1-vace-14b"}
PROFILES = {"wan": "t2v", "wan_1.3B": "t2v_1.3B", "wan_i2v": "i2v", "wan_2_2": "t2v_2_2", "wan_2_2_5B": "ti2v_2_2"}
SAMPLERS = {"unipc": "unipc", "euler": "euler-full"}
NOTICE_KEYS = {"sampler": "sample_solver"}  # WanGP's name for a compared value, by which a notice would call it

Document = dict[str, Any]


def main(source: Path) -> int:
    with TemporaryDirectory() as temporary:
        root = Path(temporary)
        os.environ["REELWRIGHT_HOME"] = str(root / "home")
        (root / "wgp.py").touch()
        files = []
        for original in sorted([*source.glob("defaults/*.json"), *source.glob("profiles/**/*.json")]):
            files.append(root / original.relative_to(source))
            files[-1].parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(original, files[-1])
        runner = Runner(Settings(device="cpu", ram=200))
        counts: Counter[tuple[str, str]] = Counter()
        for file in files:
            name = file.relative_to(root)
            verdict, detail = survey(file, root, runner)
            counts[name.parts[0], verdict] += 1
            print(f"{verdict:16} {name.as_posix()}  {detail}".rstrip())
    for (folder, verdict), count in sorted(counts.items()):
        print(f"{folder}: {count} {verdict}")
    return int(any(verdict == "WRONG" for _, verdict in counts))


def survey(file: Path, root: Path, runner: Runner) -> tuple[str, str]:
    """One file's verdict, and the reason for it."""
    stated = json.loads(file.read_text(encoding="utf-8-sig"))
    model = stated.get("model", {})
    architecture = model.get("architecture") or PROFILES.get(file.parent.name)
    if architecture == "t2v_2_2" and not model and ("i2v" in file.name or "Inp" in file.name):
        architecture = "i2v_2_2"
    if architecture == "vace_14B_2_2" and not model.get("modules"):
        architecture = "vace_fun_14B_2_2"
    flags: Document = {} if stated.get("prompt") else {"prompt": "a harbour"}
    if not model:
        flags["model"] = STOCK.get(architecture, STOCK["t2v"])  # another family's profile must be refused even so
    expected = None
    if architecture in STOCK:
        for key in ("loras", "loras_multipliers"):
            if isinstance(other := model.get(key), str):  # it refers to that key of another model
                model[key] = json.loads((root / "defaults" / f"{other}.json").read_text("utf-8-sig"))["model"][key]
        expected = stated_values(stated, own_weights(file, model, architecture, root))
        for lora in expected["loras"]:
            write_lora(root / "loras" / lora, STOCK[architecture])
        if architecture.startswith(("i2v", "flf2v", "fun_inp", "animate2")):
            width, height = map(int, stated.get("resolution", "832x480").split("x"))
            Image.new("RGB", (width, height)).save(root / "start.png")
            flags["image"] = str(root / "start.png")
            if architecture.startswith("flf2v"):
                flags["end_image"] = flags["image"]
            if architecture == "animate2":
                frames = np.zeros((81, 48, 80, 3), np.uint8)
                write_mp4(root / "driving.mp4", frames, (80, 48), 24, comment="")
                flags["driving_video"] = str(root / "driving.mp4")
    try:
        item = read_source(file, Job(**flags))[0]
        if isinstance(item.job, UserError):
            raise item.job
        job = runner.prepare(item.job).job
    except UserError as error:
        is_by_name = "is not a Wan model that Reelwright runs" in str(error)
        return ("refused by name", "") if is_by_name else ("refused", str(error))
    finally:
        shutil.rmtree(root / "loras", ignore_errors=True)
    return compare(expected, job, item.notices) if expected else ("WRONG", f"planned on {job.model}")


def compare(expected: Document, job: ResolvedJob, notices: list[str]) -> tuple[str, str]:
    """Right if the plan has every stated value, altered if a notice names each difference, and otherwise wrong."""
    planned = planned_values(job)
    differences = [key for key, value in expected.items() if planned[key] != value]
    detail = "; ".join(f"{key}: {expected[key]} became {planned[key]}" for key in differences)
    if any(not any(f"WanGP {NOTICE_KEYS.get(key, key)}," in notice for notice in notices) for key in differences):
        return "WRONG", detail
    left_out = [notice for notice in notices if ", unsupported:" in notice]
    return ("altered", " ".join([detail, *left_out])) if differences or left_out else ("right", "")


def own_weights(file: Path, model: Document, architecture: str, root: Path) -> tuple[str, str | None]:
    """The `model` and `model_low` that a file must plan on. A finetune's files are written into ckpts/."""
    if not model:
        return STOCK[architecture], None
    if file.stem in STOCK:
        return STOCK[file.stem], None
    if isinstance(model["URLs"], str) and model["URLs"] in STOCK:
        return STOCK[architecture if model.get("modules") else model["URLs"]], None
    paths = [root / "ckpts" / file_name(model[key][0]) for key in ("URLs", "URLs2") if isinstance(model.get(key), list)]
    for path in paths:
        write_header(path, shapes_of(STOCK[architecture]))
    high, low, *_ = *map(str, paths), None, None
    return str(high), low


def stated_values(stated: Document, weights: tuple[str, str | None]) -> Document:
    """What a file states, and from that each step's expert, guidance and LoRA strengths, by WanGP's rules."""
    model = stated.get("model", {})
    keys = {"steps": "num_inference_steps", "shift": "flow_shift", "frames": "video_length"}
    values = {ours: stated[theirs] for ours, theirs in keys.items() if theirs in stated} | {"model": weights}
    if "resolution" in stated:
        multiple = 32 if "5b" in weights[0] else 16
        values["size"] = "x".join(str(int(side) // multiple * multiple) for side in stated["resolution"].split("x"))
    values["svi"] = "svi2pro" in model.get("architecture", "")
    solver = stated.get("sample_solver", "unipc")
    values["sampler"] = SAMPLERS.get(solver, solver)

    phases = phase_of_steps(stated)
    if "switch_threshold" in stated:
        first_low = stated.get("model_switch_phase", 1) if stated["guidance_phases"] == 3 else 1
        values["experts"] = [int(phase >= first_low) for phase in phases]
    if "guidance_scale" in stated:
        values["guidance"] = [stated[f"guidance{phase + 1 if phase else ''}_scale"] for phase in phases]
    names = [*model.get("loras", []), *stated.get("activated_loras", [])]
    multipliers = [*map(str, model.get("loras_multipliers", [])), *stated.get("loras_multipliers", "").split()]
    values["loras"] = {}
    for name, multiplier in zip(names, multipliers + ["1"] * len(names), strict=False):
        parts = [float(part) for part in multiplier.split(";")]
        values["loras"][file_name(name)] = [parts[phase if len(parts) > 1 else 0] for phase in phases]
    return values


def phase_of_steps(stated: Document) -> list[int]:
    """Each step's guidance phase: the number of thresholds that its timestep has reached."""
    steps = stated.get("num_inference_steps", 30)
    shift = stated.get("flow_shift", 5)
    thresholds = [stated[key] for key in ("switch_threshold", "switch_threshold2") if key in stated]
    is_euler = stated.get("sample_solver") == "euler"
    phases = []
    for step in range(steps):
        level = 1 - 0.999 * step / (steps - 1) if is_euler else 0.999 * (1 - step / steps)
        time = 1000 * shift * level / (1 + (shift - 1) * level)
        phases.append(sum((time if is_euler else int(time)) <= threshold for threshold in thresholds))
    return phases


def planned_values(job: ResolvedJob) -> Document:
    """The same values, from the steps that the job would run."""
    steps = [(phase, step) for phase in phases_of(job) for step in phase.steps]
    paths = [Path(lora.path) for lora in job.loras]
    return job.given() | {
        "model": (job.model, job.model_low),
        "svi": bool(job.svi),
        "experts": [phase.expert for phase, _ in steps],
        "guidance": [step.guidance for _, step in steps],
        "loras": {path.name: [dict(phase.loras).get(path, 0) for phase, _ in steps] for path in paths},
    }


def file_name(url: str) -> str:
    return url.rpartition("/")[2]


def shapes_of(model: str) -> dict[str, list[int]]:
    manifest = json.loads(
        gzip.decompress((MANIFESTS / f"{SHAPES_LIKE.get(model, model)}.original.json.gz").read_bytes())
    )
    return dict(manifest["tensors"])


def write_lora(path: Path, model: str) -> None:
    layer = "blocks.0.self_attn.q"
    width = shapes_of(model)[f"{layer}.weight"][0]
    write_header(path, {f"{layer}.lora_A.weight": [4, width], f"{layer}.lora_B.weight": [width, 4]})


def write_header(path: Path, shapes: dict[str, list[int]]) -> None:
    """Writes a safetensors file of bf16 zeros that takes no room on the disk."""
    header = {}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).expanduser()))
