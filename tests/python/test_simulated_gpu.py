"""The simulated GPU notices the faults that it is there to find."""

import signal
import subprocess
import sys

import pytest
import torch

pytestmark = pytest.mark.gpu

SCRIPT = """
import ctypes, torch
from torchtrace import _C
x = torch.zeros(64, device="cuda")
def launch(body, blocks=1, times=1):
    source = 'extern "C" __global__ void __launch_bounds__(32) kernel(float* x) {' + body + '}'
    driver, function, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p(x.data_ptr())
    assert driver.cuModuleLoadData(ctypes.byref(function), _C._compile_cuda(source, 90)) == 0
    config = (ctypes.c_uint * 16)(blocks, 1, 1, 32, 1, 1)
    for _ in range(times):
        assert driver.cuLaunchKernelEx(config, function, ctypes.byref(ctypes.pointer(address)), None) == 0
    torch.cuda.synchronize()
"""


@pytest.fixture
def simulate(monkeypatch):
    if torch.cuda.get_device_name() != "Simulated GPU":
        pytest.skip("needs the simulated GPU")
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    return lambda ending: subprocess.run(
        [sys.executable, "-c", SCRIPT + ending], capture_output=True, text=True, check=False
    )


@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [
        ("launch('x[threadIdx.x] = 1;'); assert x.sum().item() == 32", 0, ""),
        ("ctypes.string_at(x.data_ptr(), 4)", -signal.SIGSEGV, ""),
        ("launch('x[33 + threadIdx.x] = 1;')", -signal.SIGSEGV, ""),
        ("launch('*(double*)(x + 1) = 1;')", -signal.SIGILL, ""),
        ("launch('if (threadIdx.x == 0) __syncthreads(); else __syncwarp();')", 1, "different barriers"),
    ],
)
def test_a_fault_ends_the_process(ending, status, message, simulate):
    run = simulate(ending)
    assert run.returncode == status and message in run.stderr, run.stderr


@pytest.mark.parametrize(
    ("index", "blocks", "barrier"),
    [("threadIdx", 1, ""), ("threadIdx", 1, "__syncthreads();"), ("blockIdx", 32, "")],
)
def test_threads_and_blocks_run_in_both_orders(index, blocks, barrier, simulate):
    """The first and the last each append a digit."""
    body = (
        f"{barrier} if (({index}.x == 0 || {index}.x == 31) && ({blocks} == 1 || threadIdx.x == 0))"
        f" x[0] = 10 * x[0] + ({index}.x == 0 ? 1 : 2);"
    )
    run = simulate(f"launch({body!r}, {blocks}, times=2); print(int(x[0]))")
    assert run.stdout.strip() == "2112", run.stderr
