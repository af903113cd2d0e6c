"""The callable of a stub whose graph has taps."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from torchtrace import _C
from torchtrace._capture import record
from torchtrace._capture.build import Build, harmless_inputs, stub_of
from torchtrace._capture.options import Options
from torchtrace._capture.taps import Taps


@dataclasses.dataclass
class TapSwitch:
    """Runs a tapped graph: the version with snapshots while something is recording, else the one without."""

    options: Options
    gm: fx.GraphModule  # by which to find the stub, which would never be freed if this held it
    traced_meta: dict[str, Any]
    versions: dict[bool, Callable[..., Any]]

    def __call__(self, *inputs: Any) -> Any:
        is_recording = bool(record.open_logs.get())
        if is_recording not in self.versions:
            _C.call_isolated(lambda: self.add_version(is_recording, inputs))
        return self.versions[is_recording](*inputs)

    def add_version(
        self, takes_snapshots: bool, inputs: Sequence[Any], metas: Sequence[dict[str, Any]] = ()
    ) -> None:
        stub = stub_of(self.gm)
        if stub is None:  # reset() has dropped it, in the midst of its last call
            self.versions[takes_snapshots] = self.versions[not takes_snapshots]
            return
        gm = _C.traced_graph(stub, inputs)
        gm.meta.update(self.traced_meta)
        for node, meta in zip(gm.graph.nodes, metas, strict=False):
            node.meta = meta.copy()
        build = Build(self.options, gm)
        build.taps = Taps(stub.name, takes_snapshots=takes_snapshots)
        self.versions[takes_snapshots] = build.run(harmless_inputs(gm, inputs))
