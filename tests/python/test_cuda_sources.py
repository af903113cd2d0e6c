"""What of the CUDA target needs no GPU: the generated source, its compiler, and the cache on disk."""

import ctypes
import importlib.util
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import random_expressions
import torch
import torch.nn.functional as F

import torchtrace
from torchtrace import _C

KERNEL = 'extern "C" __global__ void twice(float* x) { *x *= 2; }'


@pytest.fixture(scope="module")
def nvrtc():
    """The libraries from NVIDIA's wheel, loaded as a CUDA build of torch would have them."""
    spec = importlib.util.find_spec("nvidia")
    folders = spec.submodule_search_locations if spec else []
    paths = [path for folder in folders for path in sorted(Path(folder).glob("*/lib/libnvrtc*.so.*"))]
    paths = [str(path) for path in paths if ".alt." not in path.name]
    if not paths:
        pytest.skip("needs the package nvidia-cuda-nvrtc")
    for path in paths:
        ctypes.CDLL(path)
    return paths


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHTRACE_CACHE_DIR", str(tmp_path / "a cache"))
    return tmp_path / "a cache" / "kernels"


def sources_of(function, *inputs, dynamic=False):
    """As if the function's tensors were on a GPU."""
    graphs = []
    backend = lambda gm, examples: graphs.append(_C.native_backend(gm, examples)) or graphs[-1]  # noqa: E731
    torchtrace.optimize(backend, dynamic=dynamic)(function)(*inputs)
    tensor_type = r"(%\d+: \w+\[[^\]]*\](?: strides \[[^\]]*\])?)"
    texts = [re.sub(tensor_type, r'\1 on "cuda:0"', graph.ir) for graph in graphs]
    return [source for text in texts for source in _C._cuda_sources(text)]


def check_compiles(sources, architecture=90):
    for source in set(sources):
        assert _C._compile_cuda(source, architecture).startswith(b"\x7fELF")


@pytest.mark.usefixtures("nvrtc")
def test_random_expressions_compile():
    sources = []
    for seed in range(40):
        lines, results, arguments = random_expressions.random_program(seed)
        text, program = random_expressions.compiled(lines, results, arguments)
        if "torch.tensor" not in text:  # a literal tensor has no text in the IR
            sources += sources_of(program, *arguments.values())
    assert len(sources) > 60
    check_compiles(sources)


@pytest.mark.usefixtures("nvrtc")
@pytest.mark.parametrize("architecture", [75, 80, 120])
def test_layers_compile_for_other_cards(architecture):
    def function(x, weight):
        return F.layer_norm(x + 1, (96,), weight).softmax(-1).half(), x.sum(-1), (x > 0).any(-1)

    x = torch.randn(5, 96, dtype=torch.bfloat16)
    check_compiles(sources_of(function, x, x[0].clone(), dynamic=True), architecture)


@pytest.mark.usefixtures("nvrtc")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("width", "mask"), [(32, "bool"), (64, None), (128, "bool")])
def test_products_and_attention_compile(dtype, width, mask):
    heads = f'{dtype}[2, 4, 9, {width}] on "cuda:0"'
    sources = _C._cuda_sources(f"""
        %0: {heads} = input
        %1: {mask or dtype}[9, 9] on "cuda:0" = input
        %2: {dtype}[8, 8] on "cuda:0" = input
        %3: {heads} = aten::scaled_dot_product_attention %0, %0, %0, %1, 0.0, False, None, False
        %4: {dtype}[8, 8] on "cuda:0" = aten::mm %2, %2
        return %3, %4""")
    assert [re.findall(r"\) (\w+)\(const", source)[-1] for source in sources] == ["attention", "product"]
    check_compiles(sources, 80)


@pytest.mark.usefixtures("nvrtc")
def test_an_update_of_many_tensors_compiles_as_few_kernels():
    def update(weights, gradients, rate):
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.lerp_(gradient, rate).div_(rate)

    weights, gradients = ([torch.ones(8 + size % 3, 4) for size in range(60)] for _ in range(2))
    sources = sources_of(update, weights, gradients, 0.5, dynamic=True)
    assert 3 <= len(sources) <= 6
    check_compiles(sources)


def test_repeated_layers_share_their_code():
    def function(x, weights):
        for weight in weights:
            x = F.rms_norm(x @ weight, (64,)).relu()
        return x

    sources = sources_of(function, torch.randn(4, 64), [torch.randn(64, 64) for _ in range(5)])
    assert (len(sources), len(set(sources))) == (5, 1)


@pytest.mark.usefixtures("nvrtc")
def test_an_entry_is_read_back(cache):
    code = _C._compile_cuda(KERNEL, 90)
    (entry,) = cache.iterdir()
    assert entry.read_bytes().startswith(b"torchtrace kernel 1 ")
    written = entry.stat().st_ino
    assert (_C._compile_cuda(KERNEL, 90), entry.stat().st_ino) == (code, written)
    assert _C._compile_cuda(KERNEL, 80) != code


@pytest.mark.usefixtures("nvrtc")
@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: b"",
        lambda whole: whole[:-100],
        lambda whole: whole[:-1] + bytes([whole[-1] ^ 1]),
        lambda whole: whole.replace(b"kernel 1", b"kernel 2", 1),
    ],
)
def test_a_damaged_entry_is_rebuilt(cache, damage):
    code = _C._compile_cuda(KERNEL, 90)
    (entry,) = cache.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    assert (_C._compile_cuda(KERNEL, 90), entry.read_bytes()) == (code, whole)


@pytest.mark.usefixtures("nvrtc")
def test_a_cache_that_cannot_be_written_is_no_obstacle(cache):
    cache.parent.write_text("a file where the folder should be")
    check_compiles([KERNEL])


def test_processes_share_a_cache(cache, nvrtc):
    script = f"""
import ctypes
from torchtrace import _C
for path in {nvrtc}:
    ctypes.CDLL(path)
for factor in range(10):
    assert _C._compile_cuda({KERNEL!r}.replace("2", str(factor)), 90).startswith(b"\\x7fELF")
"""
    processes = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert len(list(cache.iterdir())) == 10


@pytest.mark.usefixtures("nvrtc")
def test_a_failure_carries_the_compilers_log(cache):
    with pytest.raises(RuntimeError, match="no_such_name"):
        _C._compile_cuda(KERNEL.replace("2", "no_such_name"), 90)
    assert not cache.exists()


@pytest.mark.parametrize(
    ("backend", "options", "error", "message"),
    [
        ("native", {"max_autotune": True}, ValueError, "'max_autotune'.*cuda_graphs and freezing"),
        ("native", {"cuda_graphs": "no"}, TypeError, "True or False"),
        ("native", ["cuda_graphs"], TypeError, "must be a dict"),
        ("eager", {"cuda_graphs": False}, ValueError, "native"),
    ],
)
def test_bad_options_are_named(backend, options, error, message):
    with pytest.raises(error, match=message):
        torchtrace.optimize(backend, options=options)


def test_the_option_survives_pickling():
    optimized = torchtrace.optimize(options={"cuda_graphs": False})(torch.nn.Tanh())
    assert not pickle.loads(pickle.dumps(optimized)).__call__._options.uses_cuda_graphs
