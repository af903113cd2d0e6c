"""The Python in README.md and docs/ runs and prints what is shown. The scripts in examples/ run."""

import contextlib
import doctest
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree

import torchtrace
from torchtrace._backends import registry

ROOT = Path(__file__).parents[2]
# test_models.py and test_distributed.py run these, with a download and with torchrun.
RUN_ELSEWHERE = {"sentences.py", "distilgpt2.py", "trainer.py", "onnx_export.py", "distributed.py"}


def examples_in(page):
    """Each block, padded so that a traceback has its line in the page, and the `text` block after it."""
    text = page.read_text()
    pattern = r"^```python\n((?:(?!```).*\n)*)```\n(?:\n```text\n((?:(?!```).*\n)*)```$)?"
    blocks = re.finditer(pattern, text, re.MULTILINE)
    return [("\n" * text.count("\n", 0, block.start(1)) + block[1], block[2]) for block in blocks]


def comparable(output):
    """Without the places, which differ between a page and a script, and bytecode offsets."""
    output = re.sub(r"[^\s(\"]*\.(py|md):\d+", "PLACE", output)
    return re.sub(r"__resume_at_\d+_", "__resume_at_", output)


def is_as_shown(shown, printed):
    """`...` stands for any text."""
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    return doctest.OutputChecker().check_output(comparable(shown), comparable(printed), flags)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])

    def forward(self, x, mask=None):
        for block in self.blocks:
            x = block(x).softmax(-1)
        return x if mask is None else x * mask


class Total(nn.Module):
    def forward(self, x):
        return x.sum()


def readers_names():
    """What an example may use without defining it."""
    model, x = Model(), torch.randn(2, 4)
    return {
        "torch": torch,
        "torchtrace": torchtrace,
        "nn": nn,
        "F": nn.functional,
        "pytree": _pytree,
        "x": x,
        "batch": x,
        "tokens": x,
        "mask": x > 0,
        "loss": x.sum(),
        "sizes": [2, 4],
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters()),
        "f": lambda x: x + 1,
        "my_backend": lambda gm, example_inputs: gm.forward,
        "train_step": lambda batch: model(batch).sum().backward(),
        "net": nn.Sequential(model, nn.Flatten(0), nn.Linear(8, 1), Total()),
        "image": x,
        "TorchFunctionMode": TorchFunctionMode,
    }


@pytest.fixture(autouse=True)
def undo_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))
    for name, value in dict(vars(torchtrace.config)).items():
        monkeypatch.setattr(torchtrace.config, name, value)
    yield
    torchtrace.set_logs("")


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if examples_in(page)]


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    if not (dist.is_available() and dist.is_gloo_available()):
        pytest.skip("torch lacks gloo")
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store")), rank=0, world_size=1)
    yield {"DistributedDataParallel": nn.parallel.DistributedDataParallel, "fully_shard": fully_shard}
    dist.destroy_process_group()


@pytest.fixture
def json_log(monkeypatch):
    with monkeypatch.context() as settings:
        settings.setenv("TORCHTRACE_LOG_FILE", "trace.jsonl")
        settings.setenv("TORCHTRACE_LOG_FORMAT", "json")
        torchtrace.set_logs("graph_breaks")
        torchtrace.optimize()(lambda x: x.sum().item())(torch.ones(2))
    return {}


@pytest.fixture
def graphviz():
    if shutil.which("dot") is None:
        pytest.skip("needs Graphviz")
    return {}


# The fixtures that do what a page's text has told the reader to, and give further names.
SET_UP = {"distributed.md": "process_group", "logging.md": "json_log", "joint-graph.md": "graphviz"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, request, capfd):
    # PyTorch keeps a sharded tensor's process group, and a child that a later test forks would hang on it.
    if page.name == "distributed.md" and "IN_OWN_PROCESS" not in os.environ:
        command = [sys.executable, "-m", "pytest", request.node.nodeid]
        subprocess.run(command, cwd=ROOT, env={**os.environ, "IN_OWN_PROCESS": "1"}, check=True)
        return
    names = request.getfixturevalue(SET_UP[page.name]) if page.name in SET_UP else {}
    for index, (example, shown) in enumerate(examples_in(page)):
        if (page.name, index) != ("README.md", 0):  # which must stand alone
            names = readers_names() | names | {"model": Model()}
        with contextlib.redirect_stdout(sys.stderr):  # where the logs go, so that the order is kept
            exec(compile(example, page, "exec"), names)
        printed = capfd.readouterr().err
        if shown is not None and not is_as_shown(shown, printed):
            pytest.fail(f"{page.name} shows:\n{shown}\nbut the example prints:\n{printed}", pytrace=False)


SCRIPTS = [path for path in sorted(ROOT.glob("examples/*.py")) if path.name not in RUN_ELSEWHERE]


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_script(script, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(script)])
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out


def test_the_api_reference_is_up_to_date_and_complete():
    tool = runpy.run_path(str(ROOT / "tools" / "write_api.py"))
    listed = {name for _, _, names in tool["GROUPS"] for name in names.split()}
    public = {*torchtrace.__all__, *(f"passes.{name}" for name in torchtrace.passes.__all__)}
    assert listed - {"Report"} == public - {"passes"}
    assert tool["PAGE"].read_text() == tool["page"](), "run `make docs`"


def anchors_of(page):
    text = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken
