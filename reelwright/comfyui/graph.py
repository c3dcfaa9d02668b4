"""Reads either form of a workflow into one graph, whose nodes have named inputs.

The API's form names every input. The editor's lists a node's values by position, and adds nodes that only pass
a value on.
"""

from dataclasses import dataclass
from typing import Any

from reelwright.comfyui.files import is_editor_form

MAX_NODES = 20_000
_MOST_HOPS = 50  # along links; this ends any loop
_MOST_DEPTH = 8  # of subgraphs within subgraphs
_SWITCHED_OFF = (2, 4)  # the editor's modes for a muted and a bypassed node
_SUBGRAPH_INPUTS = -10  # the id from which a subgraph's links to its own inputs start

_SIZE = ("width", "height", "length")
_WRAPPER_SIZE = ("width", "height", "num_frames")
_WRAPPER_SAMPLER = ("steps", "cfg", "shift", "seed")
# The first values of each node in the editor's form. Those that start with WanVideo are Kijai's WanVideoWrapper's.
_WIDGETS = {
    "KSampler": ("seed",),
    "KSamplerAdvanced": ("add_noise", "noise_seed"),
    "SamplerCustom": ("add_noise", "noise_seed"),
    "RandomNoise": ("noise_seed",),
    "CLIPTextEncode": ("text",),
    "EmptyHunyuanLatentVideo": _SIZE,
    "Wan22ImageToVideoLatent": _SIZE,
    "WanImageToVideo": _SIZE,
    "WanFirstLastFrameToVideo": _SIZE,
    "WanVaceToVideo": _SIZE,
    "WanCameraImageToVideo": _SIZE,
    "WanVideoSampler": _WRAPPER_SAMPLER,
    "WanVideoSamplerSettings": _WRAPPER_SAMPLER,
    "WanVideoSamplerv2": ("cfg", "seed"),
    "WanVideoTextEncode": ("positive_prompt",),
    "WanVideoTextEncodeCached": ("model_name", "precision", "positive_prompt"),
    "WanVideoEmptyEmbeds": _WRAPPER_SIZE,
    "WanVideoImageToVideoEncode": _WRAPPER_SIZE,
    "WanVideoVACEEncode": _WRAPPER_SIZE,
}
# Nodes that hand on one input as it is, and that input's name.
_CONSTANTS = {
    "PrimitiveNode": "value",
    "PrimitiveInt": "value",
    "PrimitiveString": "value",
    "PrimitiveStringMultiline": "value",
    "INTConstant": "value",
    "StringConstant": "string",
    "Seed (rgthree)": "seed",
}
# The editor's own nodes that stand for a link. A GetNode continues from the SetNode of the same name.
_WIRES = ("Reroute", "SetNode", "GetNode")


@dataclass(frozen=True)
class Link:
    """An input that comes from another node."""

    node: str  # its id


@dataclass(frozen=True)
class Node:
    type: str
    inputs: dict[str, Any]  # by name: a value or a `Link`


@dataclass(frozen=True)
class Graph:
    """The nodes that are switched on, by id."""

    nodes: dict[str, Node]

    def input(self, node: Node, name: str) -> Any:
        """What feeds an input: a plain value, or the `Node` that computes it. None if that cannot be told."""
        value = node.inputs.get(name)
        for _ in range(_MOST_HOPS):
            if not isinstance(value, Link):
                return value
            source = self.nodes.get(value.node)
            if not source or not (source.type in _CONSTANTS or source.type in _WIRES):
                return source
            value = source.inputs.get(_CONSTANTS.get(source.type, "value"))
        return None

    def upstream(self, node: Node, names: tuple[str, ...]) -> list[Node]:
        """The node, the one that feeds its input of one of these names, the one that feeds that one's, and so on."""
        chain = [node]
        for _ in range(_MOST_HOPS):
            name = next((name for name in names if name in chain[-1].inputs), "")
            source = self.input(chain[-1], name) if name else None
            if not isinstance(source, Node):
                break
            chain.append(source)
        return chain


def read_graph(workflow: dict[str, Any]) -> Graph:
    """The graph of a workflow. One that is malformed, or has more than `MAX_NODES` nodes, gives an empty graph."""
    nodes: dict[str, Node] = {}
    try:
        if is_editor_form(workflow):
            subgraphs = {one["id"]: one for one in (workflow.get("definitions") or {}).get("subgraphs", [])}
            _EditorReader(subgraphs, nodes).add(workflow, path=(), arguments=[])
        else:
            nodes = {id: _api_node(node) for id, node in workflow.items() if isinstance(node, dict)}
    except (AttributeError, LookupError, TypeError, ValueError):
        return Graph({})
    return Graph(nodes if len(nodes) <= MAX_NODES else {})


def _api_node(node: dict[str, Any]) -> Node:
    """A node of the API's form, where a link is written [id, output]."""
    inputs = node.get("inputs", {})
    links = {name: Link(str(value[0])) for name, value in inputs.items() if isinstance(value, list) and value}
    return Node(str(node.get("class_type")), inputs | links)


@dataclass
class _EditorReader:
    """Adds the nodes of the editor's form to `nodes`, with each subgraph's nodes in the place of its instance."""

    subgraphs: dict[str, Any]  # their definitions, by the type that their instances have
    nodes: dict[str, Node]
    entries_read: int = 0  # a few subgraphs that use each other can describe billions

    def add(self, graph: dict[str, Any], path: tuple[str, ...], arguments: list[Any]) -> None:
        """Adds one graph. `path` is the ids of the instances around it, and `arguments` what feeds its inputs."""
        self.entries_read += 1 + len(graph["nodes"]) + len(graph.get("links") or ())
        if self.entries_read > MAX_NODES or len(path) > _MOST_DEPTH:
            raise ValueError("too many nodes")

        def id_of(number: Any) -> str:
            return ":".join((*path, str(number)))

        sources = {}
        for link in filter(None, graph.get("links") or ()):
            id, origin, slot = (link["id"], link["origin_id"], link["origin_slot"]) if "id" in link else link[:3]
            sources[id] = arguments[slot] if origin == _SUBGRAPH_INPUTS else Link(id_of(origin))
        active = [node for node in graph["nodes"] if node.get("mode") not in _SWITCHED_OFF]
        setters = {node["widgets_values"][0]: Link(id_of(node["id"])) for node in active if node["type"] == "SetNode"}
        for node in active:
            linked = [one for one in node.get("inputs") or () if one.get("link") is not None]
            links = {one["name"]: sources.get(one["link"]) for one in linked}
            if node["type"] in self.subgraphs:
                self._add_instance(node, links, path)
            elif node["type"] == "GetNode":
                self.nodes[id_of(node["id"])] = Node("GetNode", {"value": setters.get(node["widgets_values"][0])})
            elif node["type"] in _WIRES:
                self.nodes[id_of(node["id"])] = Node(node["type"], {"value": next(iter(links.values()), None)})
            else:
                self.nodes[id_of(node["id"])] = Node(str(node["type"]), _widgets(node) | links)

    def _add_instance(self, instance: dict[str, Any], links: dict[str, Any], path: tuple[str, ...]) -> None:
        """Adds a subgraph's nodes. An instance may show some of their values as its own, which then win."""
        subgraph = self.subgraphs[instance["type"]]
        shown = [(str(id), name) for id, name, *_ in (instance.get("properties") or {}).get("proxyWidgets") or ()]
        values = instance.get("widgets_values") or []
        # Values that do not line up with their names might belong to any of them.
        own = dict(zip(shown, values, strict=True)) if len(shown) == len(values) else dict.fromkeys(shown)
        arguments = [links.get(one["name"], own.get(("-1", one["name"]))) for one in subgraph.get("inputs") or ()]
        path = (*path, str(instance["id"]))
        self.add(subgraph, path, arguments)
        for (id, name), value in own.items():
            node = self.nodes.get(":".join((*path, id)))
            is_overridden = value is not None or (values and len(shown) != len(values))
            if node and is_overridden and not isinstance(node.inputs.get(name), Link):
                node.inputs[name] = value


def _widgets(node: dict[str, Any]) -> dict[str, Any]:
    """A node's values by name, as far as their names are known."""
    values = node.get("widgets_values")
    names = (_CONSTANTS[node["type"]],) if node["type"] in _CONSTANTS else _WIDGETS.get(node["type"], ())
    return dict(zip(names, values, strict=False)) if isinstance(values, list) else {}
