"""Real Python, as the standard library writes it, does the same when it is traced."""

import argparse
import ast
import base64
import calendar
import collections
import colorsys
import configparser
import difflib
import email.utils
import fnmatch
import fractions
import gc
import graphlib
import html.parser
import ipaddress
import json.decoder
import json.encoder
import pathlib
import pprint
import re
import reprlib
import shlex
import statistics
import string
import subprocess
import sys
import textwrap
import tomllib
import urllib.parse

import pytest
import torch

import torchtrace

TEXT = "The quick brown fox, it's said, jumps over the lazy dog. " * 2
DATA = {"name": "fox", "sizes": [1, 2.5, None, True], "nested": {"a": [{"b": list(range(12))}]}}


def parse_arguments(n):
    parser = argparse.ArgumentParser(prog="demo")
    parser.add_argument("--size", type=int, default=1)
    parser.add_argument("names", nargs="*")
    return vars(parser.parse_args(["--size", str(n), "a", "b"])), parser.format_help()


def parse_configuration(n):
    parser = configparser.ConfigParser()
    parser.read_string(f"[model]\nlayers = {n}\nname = net%(layers)s\n")
    return dict(parser["model"]), parser.getint("model", "layers")


def parse_markup(n):
    tags = []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, attributes))
    parser.feed(f"<p id='{n}'>a &amp; b<br/></p>")
    return tags


WORKLOADS = {
    "argparse": parse_arguments,
    "ast": lambda n: ast.unparse(ast.parse(f"def f(a, *b):\n return [x + {n} for x in b if a]")),
    "base64": lambda n: base64.b32decode(base64.b32encode(TEXT[: n * 5].encode())),
    "calendar": lambda n: calendar.TextCalendar().formatmonth(2000 + n, n),
    "collections": lambda n: collections.Counter(TEXT.split()).most_common(n),
    "colorsys": lambda n: colorsys.hls_to_rgb(*colorsys.rgb_to_hls(n / 9, 0.5, 0.25)),
    "configparser": parse_configuration,
    "difflib": lambda n: list(difflib.ndiff(TEXT.split()[:8], TEXT.replace("o", "0", n).split()[:9])),
    "email": lambda n: email.utils.parseaddr(f'"Fox, Q." <fox{n}@example.com>'),
    "fnmatch": lambda n: fnmatch.translate(f"*.[a-c]?{n}"),
    "fractions": lambda n: str(sum(fractions.Fraction(1, k) for k in range(1, n + 5)).limit_denominator(9)),
    "graphlib": lambda n: list(
        graphlib.TopologicalSorter({k: range(k // 2) for k in range(n + 5)}).static_order()
    ),
    "html": parse_markup,
    "ipaddress": lambda n: [str(net) for net in ipaddress.ip_network(f"10.{n}.0.0/16").subnets(2)],
    "json": lambda n: "".join(json.encoder.JSONEncoder(indent=n, sort_keys=True).iterencode(DATA)),
    "pathlib": lambda n: (
        pathlib.PurePosixPath("/a/b", f"c{n}.txt").with_suffix(".py").relative_to("/a").parts
    ),
    "pprint": lambda n: pprint.pformat(DATA, width=20 * n),
    "re": lambda n: repr(re._parser.parse(rf"(?P<word>[a-z]{{{n},}}|\d+)\s*?$")),
    "reprlib": lambda n: reprlib.repr([DATA] * n),
    "shlex": lambda n: shlex.split(f"run --n={n} 'two words' \"and three\""),
    "statistics": lambda n: (statistics.median([n, 5, 2]), statistics.variance([n, 5, 2])),
    "string": lambda n: string.Template("$a and ${b}").substitute(a=n, b=string.capwords(TEXT)),
    "textwrap": lambda n: textwrap.fill(TEXT, 15 * n, initial_indent="> "),
    "tomllib": lambda n: tomllib.loads(f"a = [1, {n}.5]\n[b.c]\nd = 'e'\nf = {{ g = true }}"),
    "urllib": lambda n: urllib.parse.parse_qs(urllib.parse.urlencode({"q": TEXT[: n * 9], "n": n})),
}


@pytest.mark.filterwarnings("ignore:.*recompile_limit")
@pytest.mark.parametrize("name", WORKLOADS)
def test_traced_result_is_eagers(name):
    workload = WORKLOADS[name]
    traced = torchtrace.optimize()(lambda x, n: (x + 1, workload(n)))
    for n in (1, 2, 3, 1):
        assert traced(torch.ones(2), n)[1] == workload(n)


def calls_made_by(workload):
    calls = []
    sys.setprofile(
        lambda frame, event, arg: calls.append(frame.f_code.co_qualname) if event == "call" else None
    )
    try:
        return workload(2), calls
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_block_leaves_code_without_tensors_alone(name):
    WORKLOADS[name](2)  # fills the library's caches
    gc.disable()  # a finalizer would be one more call
    try:
        expected = calls_made_by(WORKLOADS[name])
        with torchtrace.optimize():
            got = calls_made_by(WORKLOADS[name])
    finally:
        gc.enable()
    assert got == expected
    assert torchtrace.stubs() == []


# CPython's own tests of what a frame evaluator could disturb.
SUITES = (
    "contextlib coroutines frame generators raise scope set super sys_setprofile sys_settrace weakref with"
)


@pytest.mark.slow
@pytest.mark.parametrize("suite", SUITES.split())
def test_cpythons_own_tests_pass_in_a_block(suite, tmp_path):
    pytest.importorskip(f"test.test_{suite}")
    script = (
        "import signal, unittest, torchtrace\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # a background job ignores it
        f"with torchtrace.optimize(): unittest.main('test.test_{suite}')"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
