"""Our kernels for convolution, pooling, attention and packed products are as accurate as PyTorch's."""

import os
import random
import subprocess
import sys

import pytest
import random_layers
import torch

import torchtrace

CAPABILITY = torch.backends.cpu.get_cpu_capability()
pytestmark = pytest.mark.skipif(CAPABILITY not in ("AVX2", "AVX512"), reason="the kernels need AVX2")


def test_random_layers():
    assert sum(map(random_layers.check, range(300))) > 200


def test_random_gradients():
    assert sum(map(random_layers.check_gradients, range(200))) > 100


@pytest.mark.parametrize(("instructions", "least"), [("avx2", 80), ("default", 0)])
def test_random_layers_on_older_cpus(instructions, least):
    environment = {**os.environ, "ATEN_CPU_CAPABILITY": instructions}
    command = [sys.executable, random_layers.__file__, "300", "420"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    assert int(run.stdout) >= least


@torch.no_grad()
@pytest.mark.parametrize("make", [random_layers.convolution, random_layers.attention, random_layers.product])
def test_the_bits_are_the_same_on_one_thread_and_two(make):
    before = torch.get_num_threads()
    try:
        for seed in range(12):
            function, tensors = make(random.Random(seed))
            torchtrace.reset()
            optimized = torchtrace.optimize(options={"freezing": True})(lambda *given, f=function: f(*given))
            results = []
            for count in (1, 2):
                torch.set_num_threads(count)
                with torch.profiler.profile() as profile:
                    results.append(optimized(*tensors))
            if any(event.name in random_layers.OWN_KERNELS for event in profile.events()):
                assert torch.equal(*results), seed
    finally:
        torch.set_num_threads(before)
