"""What each numbered op or call reads and feeds, in words that do not depend on its number."""

from __future__ import annotations

import functools
import hashlib
import posixpath
from collections import defaultdict
from typing import Any

from .._runtime.dataflow import Dataflow
from .graph import PORTS, Node, Trace
from .plan import Plan

_REACH = 5
"""In ops. A layer that runs once ends the way sooner, since its name says enough."""


def describe_dataflow(plan: Plan, flow: Trace) -> None:
    """Of each site and proxy that has others of its kind beside it."""
    nodes: dict[tuple[str, int, str], list[Node]] = defaultdict(list)
    for node in flow.nodes:
        if node.label or node.kind == "inlet":
            nodes[node.layer, node.call, node.label].append(node)
    families: dict[Any, list[tuple[Any, str, list[Node], Any]]] = defaultdict(list)
    for index, site in enumerate(plan.sites):
        port = site.ports[0]
        if site.role != "weight" and port.layer not in flow.proxies:
            path = () if port.op else port.path
            family = port.layer, port.op.rpartition("_")[0], site.role, path
            operand = port.path[0] if port.op and site.role == "input" else None
            families[family].append(
                (index, port.layer, nodes[port.layer, port.call, port.op], operand)
            )
    for name in (name for name in flow.proxies if name in plan.weighted):
        host = name.rpartition(".")[0]
        families[name.rpartition("_")[0]].append((name, host, nodes[name, 0, ""], None))
    for family, members in families.items():
        for key, owner, own, operand in members if len(members) > 1 else ():
            words = _Words(flow, owner)
            found = [(words.before(node), words.after(node)) for node in own]
            if operand is not None:
                found += [(words.before(node.inputs[operand]), "") for node in own]
            digest = hashlib.sha256(repr(found).encode()).digest()[:3]
            plan.dataflows[key] = Dataflow(family, digest)


class _Words:
    def __init__(self, flow: Trace, owner: str) -> None:
        self._flow, self._owner = flow, owner
        self._walk = functools.cache(self._describe)

    def before(self, node: Node | None) -> str:
        return self._walk(node, _REACH, True)

    def after(self, node: Node) -> str:
        return self._walk(node, _REACH, False)

    def _name(self, layer: str) -> str:
        """From the owner, so that it holds for a part of the model too."""
        return posixpath.relpath(*(f"/{name}".replace(".", "/") for name in (layer, self._owner)))

    def _describe(self, node: Node | None, reach: int, looks_back: bool) -> str:
        if node is None or not reach:
            return ""
        flow, own = self._flow, node.op or node.kind
        if node.kind in PORTS:
            own = str(node.path) if not node.layer else ""
        elif node.layer in flow.proxies:
            branches = flow.merged.get(node.layer, ())
            own = str([*map(self._name, branches), getattr(flow.proxies[node.layer], "_key", "")])
        elif node.is_layer:
            own = self._name(node.layer)
            if flow.calls[node.layer] == 1:
                return own
        others = node.inputs if looks_back else node.consumers
        parts = sorted(self._walk(x, reach - (node.kind not in PORTS), looks_back) for x in others)
        if not own and len(parts) == 1:
            return parts[0]
        return hashlib.sha256(repr((own, parts)).encode()).hexdigest()
