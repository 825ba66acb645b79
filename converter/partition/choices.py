"""Where each node may run, at what cost, and the words for why it went where it did."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import TypeAlias

from pocketgraph.devices import Accelerator, Profile
from pocketgraph.runtime.delegate import Delegate
from pocketgraph.schema import ops
from pocketgraph.schema.decomposition import parts
from pocketgraph.schema.graph import Node

Pin: TypeAlias = tuple[str, str]
"""A glob over the nodes' names, and the delegate that they should go to."""

HOSTS = "cpu", "reference"
"""The delegates that run on the CPU, in order of preference."""


@dataclass
class Choice:
    """One node's options."""

    node: Node
    pin: Pin | None
    seconds: dict[str, float] = field(default_factory=dict)
    """For each delegate that takes it. Exactly one of them is a host."""
    refusals: dict[str, str] = field(default_factory=dict)

    @property
    def host(self) -> str:
        return next(name for name in HOSTS if name in self.seconds)

    @property
    def allowed(self) -> dict[str, float]:
        if self.pin is not None and self.pin[1] in self.seconds:
            return {self.pin[1]: self.seconds[self.pin[1]]}
        return self.seconds

    def refuse(self, delegate: str, reason: str) -> None:
        del self.seconds[delegate]
        self.refusals[delegate] = reason

    def reason(self, chosen: str, sizes: str = "") -> str:
        """It holds no figure of the node's own but those of a refusal, so that like nodes can be counted together.

        `sizes` are those that a model's free sizes were costed at.
        """
        if self.pin is not None and self.pin[1] == chosen:
            return f"pinned by --place {'='.join(self.pin)}"
        if self.node.op.subgraphs:
            return "the interpreter runs control flow itself"
        own, at, reasons = self.seconds[chosen], sizes and f" at {sizes}", []
        if faster := [name for name, seconds in self.seconds.items() if seconds < own]:
            gain = f"{' or '.join(faster)} would run this node faster"
            reasons.append(f"{gain}, but would save less than a launch and the transfers cost{at}")
        elif len(self.seconds) > 1:
            reasons.append(f"estimated to be fastest here{at}")
        reasons += [f"not on {name}: {refusal}" for name, refusal in self.refusals.items()]
        return "; ".join(reasons) or "the only processor"


def matches(node: Node, glob: str) -> bool:
    """A name such as `blocks[0]` matches itself, though brackets mean something else in a glob."""
    return node.name == glob or fnmatchcase(node.name, glob)


def choice_for(
    node: Node, profile: Profile, pins: Sequence[Pin], delegates: Mapping[str, Delegate], quantized: bool
) -> Choice:
    """The last pin that matches counts. A delegate that the device does not list gets only what is pinned to it.

    `quantized` says whether any activation of the graph is, since otherwise that is the way onto an NPU.
    """
    choice = Choice(node, next((pin for pin in reversed(pins) if matches(node, pin[0])), None))
    if node.op.subgraphs:
        choice.seconds["cpu"] = 0.0
        return choice
    accelerators, pinned = profile.accelerators, choice.pin[1] if choice.pin else "cpu"
    for name in dict.fromkeys([*accelerators, pinned, *HOSTS]):
        if name in HOSTS and not choice.seconds.keys().isdisjoint(HOSTS):
            continue
        refusal = _outside_profile(node, accelerators[name], quantized) if name in accelerators else None
        if (refusal := refusal or delegates[name].supports(node)) is None:
            choice.seconds[name] = delegates[name].cost(node)
        else:
            choice.refusals[name] = refusal
    return choice


def _outside_profile(node: Node, accelerator: Accelerator, quantized: bool) -> str | None:
    """A compound op runs as its parts, so it is those that the accelerator must have."""
    excluded = any(fnmatchcase(node.op.name, glob) for glob in accelerator.exclude_ops)
    if isinstance(node.op, ops.Compound) and not excluded and (found := parts(node)) is not None:
        return next(filter(None, (_outside_profile(part, accelerator, quantized) for part in found.nodes)), None)
    if not accelerator.has_op(node.op.name):
        return f"the device profile gives it no {node.op.name}"
    indices = node.inputs[1:] if isinstance(node.op, ops.Gather) else ()  # They are addresses, not elements.
    for value in node.inputs + node.outputs:
        if not value.is_constant and value not in indices and not accelerator.has_type(value.dtype):
            if value.dtype.is_float and accelerator.has_type("int8") and not quantized:
                return f"it takes no {value.dtype}, so it needs --quantize int8 with --calibration"
            return f"it takes no {value.dtype}, only {', '.join(accelerator.types)}"
    return None
