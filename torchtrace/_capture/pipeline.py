"""From a traced GraphModule to the callable of its stub."""

from collections.abc import Callable
from typing import Any

from torch import fx

from torchtrace._capture.build import Build, Watcher
from torchtrace._capture.options import Options
from torchtrace._fx import meta


def compile_graph(
    options: Options, gm: fx.GraphModule, example_inputs: list[Any], watcher: Watcher | None
) -> Callable[..., Any]:
    if not options.only_runs_graphs:
        meta.annotate_symbols(gm)
    traced_meta = dict(gm.meta)
    symbolic_metas = [node.meta for node in gm.graph.nodes] if "fake_mode" in gm.meta else []
    build = Build(options, gm)
    compiled = build.run(example_inputs, watcher)
    if build.taps is None:
        return compiled

    from torchtrace._capture.tap_switch import TapSwitch

    switch = TapSwitch(options, build.gm, traced_meta, {build.taps.takes_snapshots: compiled})
    if symbolic_metas:  # What a backend assumes of the sizes is only guarded if it does so now.
        switch.add_version(not build.taps.takes_snapshots, example_inputs, symbolic_metas)
    return switch
