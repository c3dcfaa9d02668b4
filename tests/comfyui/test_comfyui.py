"""ComfyUI's workflows, in the shapes that its editor, its API and its saving nodes write."""

import json
from pathlib import Path

import av
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from reelwright.comfyui import read_offer

PROMPT = 'a "red" circle, 猫'
PLAIN = {"prompt": PROMPT, "size": "640x368", "frames": 33, "seed": 2**63 + 5}


def api():
    """Wan 2.2 on ComfyUI's own nodes: the second sampler carries on from the first."""
    guided = {"positive": ["50", 0], "negative": ["50", 1]}
    nodes = {
        "7": ("CLIPTextEncode", {"text": "blurred"}),
        "6": ("CLIPTextEncode", {"text": PROMPT}),
        "9": ("PrimitiveInt", {"value": 33}),
        "50": (
            "WanImageToVideo",
            {"width": 640, "height": 368, "length": ["9", 0], "positive": ["6", 0], "negative": ["7", 0]},
        ),
        "58": ("KSamplerAdvanced", {"add_noise": "disable", "noise_seed": 0, "latent_image": ["57", 0], **guided}),
        "57": (
            "KSamplerAdvanced",
            {"add_noise": "enable", "noise_seed": PLAIN["seed"], "latent_image": ["50", 2], **guided},
        ),
    }
    return {id: {"class_type": type, "inputs": inputs} for id, (type, inputs) in nodes.items()}


def editor(*nodes, off=()):
    """The editor's form, from (id, type, values, {input: the id that feeds it})."""
    graph = {"last_node_id": 99, "nodes": [], "links": [], "version": 0.4}
    for id, type, values, feeds in nodes:
        inputs = [{"name": "clip", "link": None}]
        for name, source in feeds.items():
            graph["links"].append([len(graph["links"]) + 1, source, 0, id, len(inputs), "*"])
            inputs.append({"name": name, "link": len(graph["links"])})
        mode = 4 if id in off else 0
        graph["nodes"].append({"id": id, "type": type, "mode": mode, "inputs": inputs, "widgets_values": values})
    return graph


def native(first=1, prompt=PROMPT, **more):
    return [
        (first, "CLIPTextEncode", ["blurred"], {}),
        (first + 1, "CLIPTextEncode", [prompt], more),
        (first + 2, "EmptyHunyuanLatentVideo", [640, 368, 33, 1], {}),
        (
            first + 3,
            "KSampler",
            [PLAIN["seed"], "fixed", 30, 6, "uni_pc", "simple", 1],
            {"negative": first, "positive": first + 1, "latent_image": first + 2},
        ),
    ]


def wrapper(width_from="INTConstant"):
    """Wan 2.2 on Kijai's wrapper. A linked input keeps a stale value of its own."""
    feeds = {"text_embeds": 1, "image_embeds": 5}
    return editor(
        (1, "WanVideoTextEncodeCached", ["umt5.safetensors", "bf16", PROMPT, "blurred"], {}),
        (2, width_from, [640], {}),
        (3, "SetNode", ["width"], {"INT": 2}),
        (4, "GetNode", ["width"], {}),
        (8, "Reroute", None, {"": 4}),
        (5, "WanVideoImageToVideoEncode", [832, 368, 33, 0, 1, 1, True], {"width": 8}),
        (6, "WanVideoSampler", [6, 1, 8, PLAIN["seed"], "fixed"], feeds),
        (7, "WanVideoSampler", [6, 1, 8, 43, "fixed"], feeds | {"samples": 6}),
    )


def in_subgraph(shown, values):
    """The prompt is an input of the subgraph, and the instance may show the seed as its own."""
    inner = editor(*native(prompt="stale", text=-10))
    inner["links"] = [dict(zip(["id", "origin_id", "origin_slot"], link, strict=False)) for link in inner["links"]]
    inner["nodes"][0]["properties"] = {"models": [{"name": "a"}]}  # nested deeper than a job file may be
    outer = editor((20, "6e5f", values, {}))
    outer["nodes"][0]["properties"] = {"proxyWidgets": shown}
    return outer | {"definitions": {"subgraphs": [inner | {"id": "6e5f", "inputs": [{"name": "text"}]}]}}


def offered(workflow):
    Path("a.json").write_text(json.dumps(workflow))
    return read_offer(Path("a.json")).job.given()


def without(*keys):
    return {key: value for key, value in PLAIN.items() if key not in keys}


@pytest.mark.parametrize(
    ("workflow", "expected"),
    [
        (api(), PLAIN),
        ({"client_id": "a", "prompt": api()}, PLAIN),
        (editor(*native()), PLAIN),
        (wrapper(), PLAIN),
        (wrapper(width_from="ImageResizeKJv2"), without("size")),
        (editor(*native(), *native(11, "another")), without("prompt")),
        (editor(*native(), *native(11, "another"), off=range(11, 15)), PLAIN),
        (editor(*native(text=9), (9, "TextConcatenate", ["a", "b"], {})), without("prompt")),
        (editor(*native(text=9), (9, "Reroute", None, {"": 9})), without("prompt")),
        (in_subgraph([["-1", "text"], ["4", "seed"]], [PROMPT, 7]), PLAIN | {"seed": 7}),
        (in_subgraph([["4", "seed"]], []), without("prompt")),
        (in_subgraph([["-1", "text"], ["4", "seed"]], [7]), without("prompt", "seed")),
        (api() | {"9": {"class_type": "PrimitiveInt", "inputs": {"value": 10**9}}}, without("frames")),
        (editor((1, "Note", ["a note"], {})), {}),
    ],
)
def test_only_plain_values_are_offered(workflow, expected):
    assert offered(workflow) == expected


def test_subgraphs_that_multiply_are_given_up():
    many = editor(*((id, "loop", [], {}) for id in range(100)))
    assert offered(many | {"definitions": {"subgraphs": [many | {"id": "loop"}]}}) == {}


def places(value):
    """Every (container, key) within a JSON value."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(st.data(), st.sampled_from([None, -1, 1.5, True, "", "6", [], [[]], ["6", 0], {}, {"a": []}]))
def test_a_damaged_workflow_never_crashes(data, junk):
    workflow = data.draw(st.sampled_from([api, wrapper, lambda: in_subgraph([["-1", "text"]], [PROMPT])]))()
    spots = list(places(workflow))
    container, key = spots[data.draw(st.integers(0, len(spots) - 1))]
    container[key] = junk
    Path("a.json").write_text(json.dumps(workflow))
    offer = read_offer(Path("a.json"))
    assert offer is None or offer.job.given().keys() <= PLAIN.keys()


def as_json(path):
    Path(path).write_text(json.dumps(wrapper(), ensure_ascii=False), encoding="utf-8-sig")


def png(path):
    text = PngImagePlugin.PngInfo()
    text.add_text("workflow", json.dumps(editor(*native(prompt="edited since"))))
    text.add_text("prompt", json.dumps(api()))
    Image.new("RGB", (8, 8)).save(path, pnginfo=text)


def webp(path):
    exif = Image.Exif()
    exif[0x010F] = f"workflow:{json.dumps(wrapper())}"
    first, second = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    first.save(path, save_all=True, append_images=[second], exif=exif)


def video(path, tags=None):
    is_webm = path.endswith(".webm")
    with av.open(path, "w", options={} if is_webm or tags else {"movflags": "use_metadata_tags"}) as container:
        container.metadata.update(tags or {"prompt": json.dumps(api())})
        stream = container.add_stream("libvpx-vp9" if is_webm else "mpeg4", rate=16, width=16, height=16)
        container.mux([*stream.encode(av.VideoFrame(16, 16, "yuv420p")), *stream.encode()])


def video_helper_suite(path):
    video(path, {"comment": json.dumps({"prompt": json.dumps(api()), "workflow": wrapper()})})


FILES = {"a.JSON": as_json, "a.png": png, "a.webp": webp, "a.mp4": video, "a.webm": video, "b.mp4": video_helper_suite}


@pytest.mark.parametrize("name", FILES)
def test_a_batch_names_the_file_and_offers_its_values_without_running_it(cli, grey_renderer, name):
    FILES[name](name)
    status, [line] = cli("batch", name)
    assert (status, grey_renderer.prompts) == (1, [])
    assert line["error"].startswith(f'"{name}": This is a ComfyUI workflow')
    assert json.dumps(PLAIN, ensure_ascii=False) in line["error"]


@pytest.mark.parametrize(("preset", "status"), [("portrait", "failed"), ("lightning-t2v", "planned")])
def test_a_preset_stands_for_the_model_only_if_it_names_one(cli, preset, status):
    Path("a.json").write_text(json.dumps(api()))
    _, [line] = cli("batch", "a.json", "--preset", preset, "--dry-run", "--ram", 512)
    assert line["status"] == status


def test_with_a_model_the_values_make_a_job_that_says_what_was_left_out(cli):
    Path("a.json").write_text(json.dumps(wrapper(width_from="ImageResizeKJv2")))
    status, [line] = cli("batch", "a.json", "--model", "demo", "--frames", "9", "--dry-run")
    assert (status, line["job"]["prompt"], line["job"]["seed"], line["job"]["frames"]) == (0, PROMPT, PLAIN["seed"], 9)
    assert "Not plain in it: size. Its model, LoRAs" in line["notices"][0]


@pytest.mark.parametrize("document", [{"prompt": "a workflow"}, {"prompt": "{}", "nodes": []}, [api()], "text"])
def test_other_json_is_not_taken_for_a_workflow(document):
    Path("a.json").write_text(json.dumps(document))
    assert read_offer(Path("a.json")) is None
