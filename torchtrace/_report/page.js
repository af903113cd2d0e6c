// The three panes. The program's text only ever goes into text nodes.

const DEEPEST = 10, MOST_BADGES = 3, MOST_GUARDS = 2000;
const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("data").textContent);
const stubs = new Map(report.stubs.map((stub) => [stub.name, { ...stub, ...report.details[stub.name] }]));
const graphs = [...stubs.values()].filter((stub) => stub.kind === "compiled");
const sources = new Map(report.sources);
const chosen = { stub: null, tab: "Picture", node: null, groups: [], linked: new Set() };

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  for (const child of children.flat()) if (child) made.append(child);
  return made;
}

function button(className, onclick, ...children) {
  return Object.assign(element("button", className, ...children), { onclick });
}

function fill(id, children) {
  byId(id).replaceChildren();
  for (const child of children) byId(id).append(child);
}

function highlight(pane, selector) {
  for (const old of byId(pane).querySelectorAll(".chosen")) old.classList.remove("chosen");
  const found = byId(pane).querySelector(selector);
  found?.classList.add("chosen");
  return found;
}

// Unlike scrollIntoView, this leaves a notebook around the page where it is.
function reveal(pane, target) {
  if (target) byId(pane).scrollTop = target.offsetTop - byId(pane).clientHeight / 3;
}

const baseName = (filename) => filename.split("/").at(-1);
const placeOf = (row) => `${baseName(row.filename)}:${row.lineno}`;

function tinted(target, stub) {
  target.style.setProperty("--hue", 80 + ((130 + graphs.indexOf(stub) * 143) % 230)); // no red, which is for breaks
  return target;
}

function badge(stub, tag = "span") {
  return Object.assign(tinted(element(tag, "badge", stub.name.split("_").at(-1)), stub), { title: stub.name });
}

// The overview

function activityRow(row, kind, onclick, ...title) {
  const state = row.in_last_call ? "last-call" : row.calls ? "" : "never-run";
  const reason = row.reason ? ` (${row.reason})` : "";
  return button(`row ${kind} ${state}`, onclick, ...title, element("small", "", `${placeOf(row)}${reason}: ${row.activity}`));
}

function treeRows() {
  const rows = [], shown = new Set();
  for (const frame of report.frames) {
    rows.push(activityRow(frame, "frame", () => showLine(frame.filename, frame.lineno), element("b", "", frame.function)));
    const pending = frame.children.map((name) => [name, 1]).reverse();
    while (pending.length) {
      const [name, depth] = pending.pop(), stub = stubs.get(name);
      const title = [stub.kind === "compiled" && badge(stub), element("b", "", ` ${name}`)];
      const isRepeat = shown.has(name);
      const row = isRepeat ? button("row", null, title, ", as above") : activityRow(stub, "stub", null, title);
      row.onclick = () => (chooseStub(stub), link(stub.nodes?.keys() ?? []));
      const indent = Math.min(depth, DEEPEST) * 9;
      row.style.cssText = `margin-left: ${indent}px; width: calc(100% - ${indent}px)`;
      rows.push(row);
      if (isRepeat) continue;
      row.dataset.stub = name;
      shown.add(name);
      // Only a choice is indented, so that a straight chain of stubs reads as a list.
      pending.push(...stub.children.map((child) => [child, depth + (stub.children.length > 1)]).reverse());
    }
  }
  return rows;
}

function breakRow(row) {
  const onclick = () => showStack("Break", row.stack.map((at) => [at.filename, at.lineno, at.function]));
  const causes = row.causes.map((cause) => element("div", "", `${cause.reason}. `, element("small", "", cause.hint)));
  return button("row break", onclick, element("b", "", placeOf(row)), ` in ${row.function}`, element("code", "statement", row.statement ?? row.source), causes);
}

function recompileRow(row) {
  const stub = stubs.get(row.stub ?? row.resume_stub);
  const onclick = () => (stub ? chooseStub(stub) : showLine(row.filename, row.lineno));
  const differences = row.differences.map((each) =>
    element("code", "", `${each.guard}: `, element("del", "", each.old), " \u2192 ", element("ins", "", each.new)),
  );
  return element(
    "div",
    "",
    button("row recompile", onclick, element("b", "", row.function), `, ${placeOf(row)}`, row.stub && `, as ${row.stub}`),
    element("div", "differences", differences.length ? differences : "The cause of its break has passed."),
  );
}

function showOverview() {
  const part = (title, note, rows) => (rows.length ? [element("h2", "", title, element("small", "", note)), ...rows] : []);
  const neverRun = (row) => element("div", "row", element("b", "", row.function), `, ${placeOf(row)}`, element("small", "", row.hint));
  fill("overview", [
    ...(report.frames.length ? [] : [element("p", "", "Nothing has been captured.")]),
    ...part("Optimized, but never run", "", (report.never_run ?? []).map(neverRun)),
    ...part("Breaks", "", report.breaks.map(breakRow)),
    ...part("Stubs", " \u2013 a blue bar marks the last call", treeRows()),
    ...part("Recompiles", "", report.recompiles.map(recompileRow)),
  ]);
}

// The source

function graphsByLine(filename) {
  const found = new Map();
  for (const stub of graphs) {
    for (const [file, line] of stub.lines) {
      if (file === filename) found.set(line, (found.get(line) ?? new Set()).add(stub));
    }
  }
  return found;
}

function sourceLine(filename, number, text, capturers) {
  const shown = [...capturers].sort((one, other) => (other === chosen.stub) - (one === chosen.stub));
  const marks = shown.slice(0, MOST_BADGES).map((stub) =>
    Object.assign(badge(stub, "button"), { onclick: () => chooseStub(stub, [filename, number]) }),
  );
  const more = shown.length > MOST_BADGES && `+${shown.length - MOST_BADGES} `;
  const line = element("div", "line", element("span", "number", `${number}`), element("span", "marks", marks, more), text.trimEnd());
  line.dataset.line = number;
  if (shown.length) tinted(line, shown[0]).classList.add("captured");
  if (shown.length) line.onclick = (event) => event.target.closest("button") || chooseLine(filename, number, shown);
  return line;
}

function showFile(filename) {
  const texts = sources.get(filename), captured = graphsByLine(filename);
  const breaks = new Map(report.breaks.filter((row) => row.filename === filename).map((row) => [row.lineno, row]));
  const numbers = new Set([...texts.map((_, at) => at + 1), ...captured.keys(), ...breaks.keys()]);
  const rows = texts.length ? [] : [element("p", "", "The source of this file is not available.")];
  for (const number of [...numbers].sort((one, other) => one - other)) {
    rows.push(sourceLine(filename, number, texts[number - 1] ?? "", captured.get(number) ?? []));
    if (!breaks.has(number)) continue;
    rows.at(-1).classList.add("breaks");
    for (const cause of breaks.get(number).causes) rows.push(element("div", "reason", `\u2191 break: ${cause.reason}`));
  }
  byId("files").selectedIndex = [...sources.keys()].indexOf(filename);
  fill("source", rows);
}

function showLine(filename, number) {
  showFile(filename);
  reveal("source", highlight("source", `[data-line="${number}"]`));
  markLinked();
}

// `frames` are [filename, line, function], outermost first.
function showStack(title, frames) {
  const links = frames.map(([file, line, name]) => button("link", () => showLine(file, line), `${baseName(file)}:${line} in ${name}`));
  fill("stack", [element("code", "", title), ...links.reverse()]);
  if (frames.length) showLine(...frames.at(-1));
}

// The chosen stub

function chooseNode(at) {
  const { nodes, lines } = chosen.stub, node = nodes[at];
  chosen.node = at;
  highlight("view", `[data-node="${at}"]`);
  // An input has no line of its own, so it leads to that of its first use.
  const located = node.stack.length ? node : nodes.find((user) => user.inputs.includes(at)) ?? node;
  const title = [node.name, node.value, ...node.modules.slice(-1).map((path) => `in ${path}`)].join(" ");
  showStack(title, located.stack.map((line) => lines[line]));
  link([at]);
}

function pictureView(stub) {
  if (!chosen.groups.length) chosen.groups = [(stub.groups ??= groupNodes(stub.nodes))];
  const open = (groups) => ((chosen.groups = groups), showTab());
  const crumbs = chosen.groups.flatMap((group, depth) => [depth > 0 && " \u203a ", button("link", () => open(chosen.groups.slice(0, depth + 1)), group.label)]);
  const group = chosen.groups.at(-1), hasGroups = group.parts.some((part) => part.members);
  const hint = element("small", "", hasGroups ? " \u2013 choose a thick box to open it" : " \u2013 choose a node to see its line");
  const view = tinted(element("div", "", element("div", "crumbs", crumbs, hint)), stub);
  drawGroup(view, stub.nodes, group, (part) => (part.members ? open([...chosen.groups, part]) : chooseNode(part)));
  return [view];
}

function codeView(stub) {
  const positions = new Map(stub.nodes.map((node, at) => [node.name, at]));
  let isInSubgraph = false;
  const lines = stub.code.split("\n").map((text) => {
    const line = element("div", "line", text);
    isInSubgraph ||= text.startsWith("# self.");
    const at = positions.get(/(?:^|;)\s+([^\s=]+) = /.exec(text)?.[1]);
    if (at === undefined || isInSubgraph) return line;
    line.classList.add("leads");
    line.dataset.node = at;
    return Object.assign(line, { onclick: () => chooseNode(at) });
  });
  return [element("div", "listing", lines)];
}

function sourceView(stub) {
  return [element("pre", "", stub.source ?? "This report has no source for it.")];
}

function guardsView(stub) {
  const list = element("pre", "");
  const filter = Object.assign(element("input", ""), { type: "search", placeholder: `Filter ${stub.guards.length} guards` });
  filter.oninput = () => {
    const found = stub.guards.filter((guard) => guard.includes(filter.value));
    const rest = found.length > MOST_GUARDS ? `\n\u2026 and ${found.length - MOST_GUARDS} more; narrow the filter to see them` : "";
    list.textContent = found.slice(0, MOST_GUARDS).join("\n") + rest;
  };
  filter.oninput();
  return [filter, list];
}

function bytecodeView(stub) {
  const half = (title, text) => element("div", "half", element("h2", "", title), element("pre", "", text));
  const after = stub.after.map((at) => report.listings[at]).join("\n\n") || "There is no rewritten code.";
  return [half(`Before: ${stub.start}`, report.listings[stub.before]), half("After", after)];
}

function graphsView(stub) {
  const next = stub.children.map((name) => element("p", "", button("link", () => chooseStub(stubs.get(name)), name)));
  return next.length ? next : [element("p", "", stub.calls ? "It has no graph." : "It has never run, so it has no graph yet.")];
}

const VIEWS = {
  compiled: { Picture: pictureView, Code: codeView, Source: sourceView, Guards: guardsView, Bytecode: bytecodeView },
  resume: { "Leads to": graphsView, Bytecode: bytecodeView },
};

function showTab() {
  const views = VIEWS[chosen.stub.kind];
  const current = chosen.tab in views ? chosen.tab : Object.keys(views)[0];
  const tabs = Object.keys(views).map((name) => {
    const tab = button("", () => ((chosen.tab = name), showTab()), name);
    tab.setAttribute("role", "tab");
    tab.setAttribute("aria-selected", name === current);
    return tab;
  });
  fill("tabs", tabs);
  fill("view", views[current](chosen.stub));
  const pane = byId("view"), node = highlight("view", `[data-node="${chosen.node}"]`);
  pane.scrollTo(current === "Picture" ? (pane.scrollWidth - pane.clientWidth) / 2 : 0, 0);
  markLinked();
  if (current === "Code") reveal("view", node ?? pane.querySelector(".linked"));
}

function chooseStub(stub, line = [stub.filename, stub.lineno]) {
  Object.assign(chosen, { stub, node: null, groups: [], linked: new Set() });
  highlight("overview", `[data-stub="${stub.name}"]`);
  for (const row of byId("overview").querySelectorAll(".linked")) row.classList.remove("linked");
  fill("stub-title", [element("code", "", stub.name), element("small", "", `${stub.function}, ${placeOf(stub)}: ${stub.activity}`)]);
  fill("stack", []);
  showKernels(stub);
  showTab();
  showLine(...line);
}

byId("headline").textContent = report.headline;
const titleOf = (filename) => (filename.includes("/") ? `${baseName(filename)} \u2013 ${filename}` : filename);
fill("files", [...sources.keys()].map((filename) => element("option", "", titleOf(filename))));
byId("files").onchange = () => {
  showFile([...sources.keys()][byId("files").selectedIndex]);
  reveal("source", byId("source").querySelector(".captured, .breaks"));
};
showOverview();
if (stubs.size) chooseStub(graphs[0] ?? [...stubs.values()][0]);
else if (report.frames.length) showLine(report.frames[0].filename, report.frames[0].lineno);
