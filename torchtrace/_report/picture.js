// The picture of a graph. A large one is drawn a level at a time, with a box for each module.

const MOST_BOXES = 60;
const BOX_HEIGHT = 32, ROW_HEIGHT = 56, LETTER_WIDTH = 6.8, LONGEST_LABEL = 26, GAP = 10, LANE = 6;

function isInput(node) {
  return node.op === "placeholder" || node.op === "get_attr";
}

// A group is {label, members, parts}; a part is a group or a node's position. Members run one after
// another, so the boxes of a level can't form a cycle. An input goes with its first user.
function groupNodes(nodes) {
  const ordered = [], paths = [];
  nodes.forEach((node, at) => {
    if (isInput(node)) return;
    for (const member of [...node.inputs.filter((used) => isInput(nodes[used]) && !paths[used]), at]) {
      paths[member] = node.modules;
      ordered.push(member);
    }
  });

  function group(label, members, depth) {
    if (members.length <= MOST_BOXES) return { label, members, parts: members };
    const runs = [];
    for (const member of members) {
      const name = paths[member][depth];
      if (name !== undefined && runs.at(-1)?.name === name) runs.at(-1).members.push(member);
      else runs.push({ name, members: [member] });
    }
    if (runs.length === 1) return group(runs[0].name, members, depth + 1);
    const parts = runs.map((run) => (run.members.length > 1 ? group(run.name, run.members, depth + 1) : run.members[0]));
    return { label, members, parts: inStretches(parts) };
  }

  // For what has no modules to go by, such as an unrolled loop.
  function inStretches(parts) {
    if (parts.length <= 2 * MOST_BOXES) return parts;
    const stretches = [];
    for (let start = 0; start < parts.length; start += MOST_BOXES) {
      const own = parts.slice(start, start + MOST_BOXES);
      const members = own.flatMap((part) => part.members ?? part);
      const first = own.find((part) => part.members || !isInput(nodes[part])) ?? own[0];
      stretches.push({ label: first.parts ? first.label.replace(/^(from )?/, "from ") : `from ${nodes[first].name}`, members, parts: own });
    }
    return inStretches(stretches);
  }

  return group("graph", ordered, 0);
}

function shortened(label) {
  return label.length > LONGEST_LABEL ? `\u2026${label.slice(1 - LONGEST_LABEL)}` : label;
}

function boxesOf(nodes, group) {
  const boxes = [], boxOf = new Map();
  function add(part, isOuter) {
    const node = nodes[part];
    const operations = part.members?.filter((at) => nodes[at].op.startsWith("call")).length;
    const lines = node ? [isOuter ? node.name : node.label, node.value] : [part.label, `${operations} op${operations === 1 ? "" : "s"}`];
    const box = { part, lines: lines.map(shortened), title: node?.name ?? part.label, sources: new Set(), users: [] };
    box.isOuter = isOuter || (node !== undefined && !node.op.startsWith("call"));
    box.width = Math.max(...box.lines.map((line) => line.length)) * LETTER_WIDTH + 14;
    for (const member of part.members ?? [part]) boxOf.set(member, box);
    boxes.push(box);
    return box;
  }
  for (const part of group.parts) add(part, false);
  for (const member of group.members) {
    const box = boxOf.get(member);
    for (const used of nodes[member].inputs) {
      // What comes from outside the group is shown as an input, as long as there is room.
      const source = boxOf.get(used) ?? (boxes.length < 3 * MOST_BOXES ? add(used, true) : box);
      if (source === box || box.sources.has(source)) continue;
      box.sources.add(source);
      source.users.push(box);
    }
  }
  return boxes;
}

// Rows follow the longest path. An edge that passes a row takes a narrow lane in it, which all the edges
// of its source share. Each item then goes under the mean of what leads to it.
function layOut(boxes) {
  const rank = (box) => (box.row ??= Math.max(-1, ...[...box.sources].map(rank)) + 1);
  boxes.forEach(rank);
  for (const box of boxes) {
    if (!box.sources.size && box.users.length) box.row = Math.min(...box.users.map(rank)) - 1;
  }
  const rows = [], links = [];
  const place = (item) => ((rows[item.row] ??= []).push(Object.assign(item, { above: [] })), item);
  const link = (from, to) => (to.above.push(from), links.push([from, to]));
  boxes.forEach(place);
  for (const box of boxes) {
    const end = Math.max(...box.users.map(rank));
    for (let last = box; last.row < end; ) {
      const row = last.row + 1;
      for (const user of box.users) if (user.row === row) link(last, user);
      if (row === end) break;
      const lane = place({ row, width: 0, isLane: true });
      link(last, lane);
      last = lane;
    }
  }
  const mean = (items) => items.reduce((sum, item) => sum + item.x, 0) / items.length;
  const margin = (item) => (item.width + (item.isLane ? LANE : GAP)) / 2;
  rows.forEach((row) => {
    const wanted = new Map(row.map((item) => [item, item.above.length ? mean(item.above) : -1]));
    row.sort((one, other) => wanted.get(one) - wanted.get(other));
    let x = -row.reduce((sum, item) => sum + margin(item), 0);
    for (const item of row) {
      item.x = x + margin(item);
      x += 2 * margin(item);
    }
  });
  const reach = Math.max(0, ...rows.flat().map((item) => Math.abs(item.x) + item.width / 2)) + GAP;
  return { links, reach, height: rows.length * ROW_HEIGHT };
}

function shape(parent, tag, attributes = {}, text = "") {
  const made = parent.appendChild(document.createElementNS("http://www.w3.org/2000/svg", tag));
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = text;
  return made;
}

// `choose` gets the part that was clicked.
function drawGroup(parent, nodes, group, choose) {
  const boxes = boxesOf(nodes, group);
  const { links, reach, height } = layOut(boxes);
  const svg = shape(parent, "svg", { width: 2 * reach, height, viewBox: `${-reach} -8 ${2 * reach} ${height}` });
  const arrow = shape(svg, "marker", { id: "arrow", markerWidth: 6, markerHeight: 6, refX: 5, refY: 3, orient: "auto" });
  shape(arrow, "path", { d: "M0 0L6 3L0 6z" });
  const nearest = (item, x) => Math.max(item.x - item.width / 3, Math.min(item.x + item.width / 3, x));
  for (const [from, to] of links) {
    const start = nearest(from, to.x), end = nearest(to, from.x);
    const top = from.row * ROW_HEIGHT + BOX_HEIGHT, bottom = to.row * ROW_HEIGHT, middle = (top + bottom) / 2;
    const d = `M${start} ${top}C${start} ${middle} ${end} ${middle - 4} ${end} ${bottom}`;
    shape(svg, "path", to.isLane ? { d: `${d}v${BOX_HEIGHT}` } : { d, "marker-end": "url(#arrow)" });
  }
  for (const box of boxes) {
    const kind = box.part.members ? "group" : box.isOuter ? "outer" : "operation";
    const drawn = shape(svg, "g", { class: kind, role: "button", tabindex: 0, transform: `translate(${box.x} ${box.row * ROW_HEIGHT})` });
    if (!box.part.members) drawn.dataset.node = box.part;
    drawn.members = box.part.members;
    shape(drawn, "title", {}, box.title);
    shape(drawn, "rect", { x: -box.width / 2, width: box.width, height: BOX_HEIGHT, rx: box.isOuter ? 14 : 4 });
    shape(drawn, "text", { y: box.lines[1] ? 14 : 20 }, box.lines[0]);
    shape(drawn, "text", { y: 26 }, box.lines[1]);
    drawn.onclick = () => choose(box.part);
    drawn.onkeydown = (event) => event.key === "Enter" && choose(box.part);
  }
}
