// Source lines, stubs, nodes and kernels lead to each other through a set of the chosen stub's nodes.

function showKernels(stub) {
  const rows = (stub.kernels ?? []).map((kernel, at) => {
    const label = `${kernel.phase === "backward" ? "backward, " : ""}${kernel.kind} `;
    const row = button("row", () => chooseKernel(at), element("small", "", label), element("b", "", kernel.name));
    row.dataset.kernel = at;
    return row;
  });
  fill("kernels", rows.length ? [element("h2", "", "Kernels", element("small", "", ` \u2013 ${rows.length}, in order`)), ...rows] : []);
}

function markLinked() {
  const { stub, linked } = chosen, filename = [...sources.keys()][byId("files").selectedIndex];
  const frames = [...linked].flatMap((at) => stub.nodes[at].stack.map((line) => stub.lines[line]));
  const lines = new Set(frames.filter(([file]) => file === filename).map(([, line]) => line));
  const mark = (pane, selector, isLinked) => {
    for (const each of byId(pane).querySelectorAll(selector)) each.classList.toggle("linked", isLinked(each));
  };
  mark("source", ".captured", (line) => lines.has(+line.dataset.line));
  mark("view", "[data-node], .group", (box) => (box.members ?? [+box.dataset.node]).some((at) => linked.has(at)));
  mark("kernels", "[data-kernel]", (row) => stub.kernels[row.dataset.kernel].nodes.some((at) => linked.has(at)));
}

// A chosen kernel stays where it is, and any other choice brings the first of its kernels into sight.
function link(nodes, kernel = null) {
  chosen.linked = new Set(nodes);
  markLinked();
  highlight("kernels", `[data-kernel="${kernel}"]`);
  if (kernel === null) reveal("kernels", byId("kernels").querySelector(".linked"));
}

function chooseKernel(at) {
  const { nodes, kernels } = chosen.stub, [first] = kernels[at].nodes;
  if (first !== undefined) {
    chosen.groups = [(chosen.stub.groups ??= groupNodes(nodes))];
    for (let inner; (inner = chosen.groups.at(-1).parts.find((part) => part.members?.includes(first))); ) chosen.groups.push(inner);
    showTab();
    chooseNode(first);
    centre("view", byId("view").querySelector(".chosen"));
  }
  link(kernels[at].nodes, at);
}

// A picture's boxes have no offsetTop for `reveal`.
function centre(pane, target) {
  if (!target) return;
  const inner = target.getBoundingClientRect(), outer = byId(pane).getBoundingClientRect();
  byId(pane).scrollBy(inner.x + inner.width / 2 - outer.x - outer.width / 2, inner.y - outer.y - outer.height / 2);
}

// `capturers` are the stubs that have the line, with the chosen one first if it is among them.
function chooseLine(filename, number, capturers) {
  const scrolled = byId("source").scrollTop;
  chooseStub(capturers[0], [filename, number]);
  byId("source").scrollTop = scrolled;
  const { nodes, lines } = chosen.stub;
  const isHere = (line) => lines[line][0] === filename && lines[line][1] === number;
  link([...nodes.keys()].filter((at) => nodes[at].stack.some(isHere)));
  for (const stub of capturers) byId("overview").querySelector(`[data-stub="${stub.name}"]`)?.classList.add("linked");
}
