"""The HTML report, clicked through in headless Chromium."""

import html
import json
import re
import runpy
import shutil
import subprocess

import pytest
import torch
from torch import nn

import torchtrace

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(BROWSER is None, reason="needs Chromium")

# The steps run after the page's own script. They hand values back with `see`.
DRIVER = """<script>{
const seen = {}, see = (name, value) => (seen[name] = value);
const all = (selector) => [...document.querySelectorAll(selector)];
const texts = (selector) => all(selector).map((each) => each.textContent);
const click = (selector, text = "") =>
  all(selector).find((each) => each.textContent.includes(text)).dispatchEvent(new Event("click"));
try { STEPS } catch (error) { see("error", error.stack); }
parent.postMessage(JSON.stringify(seen), "*");
}</script>"""
LISTENER = "<script>onmessage = (event) => (document.title = event.data)</script>"

SOURCE = """\
def scale(x, gain):
    y = x.cos()  # </script><img src=x onerror="window.attacked=1"> <!-- $data &amp; é
    if gain.mean() < 0:
        gain = -gain
    return y * gain
"""


def browse(page, steps, folder, *, in_notebook=False):
    driver = DRIVER.replace("STEPS", steps) + "</body>"
    if in_notebook:
        page = page.replace(html.escape("</body>"), html.escape(driver)) + LISTENER
    else:
        page = page.replace("</body>", LISTENER + driver)
    (folder / "page.html").write_text(page)
    command = [
        BROWSER,
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ]
    command += ["--disable-features=IsolateSandboxedIframes", "--virtual-time-budget=5000"]
    command += [f"--user-data-dir={folder / 'profile'}", "--window-size=1400,800", "--dump-dom"]
    done = subprocess.run(
        [*command, (folder / "page.html").as_uri()], capture_output=True, text=True, check=True
    )
    seen = json.loads(html.unescape(re.search("<title>(.*?)</title>", done.stdout)[1]))
    assert "error" not in seen, seen["error"]
    return seen


def report_of_scale(folder):
    script = folder / '<b>"&.py'
    script.write_text(SOURCE, encoding="utf-8")
    return torchtrace.explain(runpy.run_path(str(script))["scale"])(torch.ones(4), torch.ones(4))


def test_stubs_nodes_and_lines_lead_to_each_other(tmp_path):
    steps = """
        see("marks", all("#source .line").map((line) => line.querySelector(".marks").textContent));
        see("second line", all("#source .line")[1].lastChild.data);
        see("markup", [window.attacked ?? 0, all("img, option b, small b").length, texts("option")[0]]);
        see("path", all(".stub.last-call").length);
        see("never run", texts(".never-run b"));
        click("svg g", "mean");
        see("line of mean", all("#source .chosen")[0].dataset.line);
        click("#source .badge", "4");
        see("picture", texts("svg .operation title"));
        click("[role=tab]", "Code");
        see("code", texts("#view .line"));
        click("#view .leads", "mul = ");
        see("line of mul", all("#source .chosen")[0].dataset.line);
        click("[role=tab]", "Guards");
        Object.assign(all("#view input")[0], { value: "is a tensor" }).oninput();
        see("guards", texts("#view pre")[0].split("\\n"));
        click("[role=tab]", "Bytecode");
        see("bytecode", texts("#view pre"));
        click(".never-run");
        click("[role=tab]", "Leads to");
        see("resume", texts("#view")[0]);
        click(".row.break");
        see("break", [all("#source .chosen")[0].dataset.line, ...texts(".reason")]);
        see("requests", performance.getEntriesByType("resource").length);
    """
    seen = browse(report_of_scale(tmp_path).to_html(), steps, tmp_path)
    assert seen["marks"] == ["", "1", "1", "", "4"]
    assert seen["second line"] == SOURCE.splitlines()[1]
    assert seen["markup"][:2] == [0, 0] and seen["markup"][2].startswith('<b>"&.py')
    assert seen["path"] == 3 and len(seen["never run"]) == 1
    assert (seen["line of mean"], seen["line of mul"]) == ("3", "5")
    assert seen["picture"] == ["mul"]
    assert seen["code"] == torchtrace.stub("__compiled_fn_4").graph.code.strip().splitlines()
    assert {guard.split()[0] for guard in seen["guards"]} == {"L['y']", "L['gain']"}
    before, after = seen["bytecode"]
    assert "cos" in before and "cos" not in after and "__compiled_fn_4" in after
    assert "never run" in seen["resume"]
    assert seen["break"] == ["3", "↑ break: branch on a tensor"]
    assert seen["requests"] == 0


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        for _ in range(20):
            x = x + self.linear(x).tanh()
        return x


def test_a_deep_model_is_drawn_a_level_at_a_time(tmp_path):
    report = torchtrace.explain(nn.Sequential(*(Block() for _ in range(32))))(torch.ones(4))
    steps = """
        see("layers", texts("svg .group title"));
        click("svg .group", "17");
        see("inside", all("svg .operation").length);
        const boxes = all("svg rect").map((box) => box.getBoundingClientRect());
        const overlap = (a, b) =>
            a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
        see("overlaps", boxes.some((a) => boxes.some((b) => a !== b && overlap(a, b))));
        click("svg .operation", "tanh");
        see("line", texts("#source .chosen")[0]);
        click(".crumbs button", "graph");
        see("again", texts("svg .group title"));
    """
    seen = browse(report.to_html(), steps, tmp_path)
    assert seen["layers"] == seen["again"] == [str(layer) for layer in range(32)]
    assert seen["inside"] >= 59 and not seen["overlaps"]
    assert "self.linear(x).tanh()" in seen["line"]


def test_a_long_flat_graph_without_source_is_drawn_in_stretches(tmp_path):
    scope = {}
    exec("def loop(x):\n    for _ in range(8000):\n        x = x.sin()\n    return x", scope)
    steps = """
        see("source", texts("#source > *"));
        const counts = [all("svg g").length];
        while (all("svg .group").length) click("svg .group"), counts.push(all("svg g").length);
        see("counts", counts);
    """
    seen = browse(torchtrace.explain(scope["loop"])(torch.ones(1)).to_html(), steps, tmp_path)
    assert seen["source"] == ["The source of this file is not available.", "31"]
    assert seen["counts"] == [3, 60, 60]


def test_a_notebook_shows_the_page_in_a_frame(tmp_path):
    steps = 'click("svg g", "cos"); see("line", all("#source .chosen")[0].lastChild.data);'
    seen = browse(report_of_scale(tmp_path)._repr_html_(), steps, tmp_path, in_notebook=True)
    assert seen["line"] == SOURCE.splitlines()[1]


def test_an_empty_report_says_so(tmp_path):
    seen = browse(torchtrace.report().to_html(), 'see("text", texts("nav"))', tmp_path)
    assert seen["text"] == ["Nothing has been captured."]


def test_a_break_shows_its_statement_and_a_straight_chain_is_not_indented(tmp_path):
    def chain(x):
        x = torch.add(
            x.sin(),
            torchtrace.graph_break() or 1,
        )
        torchtrace.graph_break()
        return x.cos()

    page = torchtrace.explain(chain)(torch.ones(2)).to_html()
    steps = """see("statement", texts(".statement")[0]);
    see("margins", all("#overview [data-stub]").map((row) => row.style.marginLeft));"""
    seen = browse(page, steps, tmp_path)
    assert seen["statement"].splitlines()[::3] == ["x = torch.add(", ")"]
    assert len(seen["margins"]) == 5 and len(set(seen["margins"])) == 1


def test_lines_stubs_nodes_and_kernels_highlight_each_other(tmp_path):
    def forward(x, weight):
        y = (x + 1).tanh()
        return y @ weight

    leaves = torch.randn(2, 8, 8, requires_grad=True).unbind()
    page = torchtrace.explain(forward)(*leaves).to_html()
    steps = """
    const linked = (name) => see(name, {
      lines: texts("#source .linked").map((line) => line.includes("tanh") ? "tanh" : "product"),
      nodes: texts("#view .linked text:first-of-type"),
      kernels: texts("#kernels .linked"),
      stubs: all("#overview .chosen").length,
    });
    click("#source .captured", "tanh()"); linked("line");
    click("#view g", "matmul"); linked("node");
    click("#kernels .row", "tanh_backward"); linked("kernel");
    click("#overview [data-stub]"); linked("stub");
    click("[role=tab]", "Source"); see("source", texts("#view pre")[0]);"""
    seen = browse(page, steps, tmp_path)
    of_tanh = ["fused fused(add, tanh)", "backward, fused fused(tanh_backward)"]
    assert seen["line"] == {"lines": ["tanh"], "nodes": ["add", "tanh"], "kernels": of_tanh, "stubs": 1}
    assert seen["kernel"] == {**seen["line"], "nodes": ["tanh"]}
    assert seen["node"]["lines"] == ["product"]
    assert [each.startswith("backward") for each in seen["node"]["kernels"]] == [False, True, True]
    assert (seen["stub"]["lines"], len(seen["stub"]["kernels"])) == (["tanh", "product"], 5)
    assert "__compiled_fn_1(x, weight)" in seen["source"]


def test_a_kernel_of_a_deep_model_opens_its_layer(tmp_path):
    layers = (nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU()) for _ in range(30))
    page = torchtrace.explain(nn.Sequential(*layers))(torch.randn(4, 8)).to_html()
    steps = """all("#kernels .row")[41].click();
    see("path", texts(".crumbs button")); see("nodes", all("#view .linked").length);
    see("kernels", all("#kernels .linked").length);"""
    seen = browse(page, steps, tmp_path)
    assert seen["path"][-1] == "20" and 1 <= seen["nodes"] <= 2 and seen["kernels"] >= 2
