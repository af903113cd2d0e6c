"""Two gloo processes on loopback. The checks that they run are in distributed_ranks.py."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}

pytestmark = pytest.mark.skipif(
    not (torch.distributed.is_available() and torch.distributed.is_gloo_available()),
    reason="torch lacks gloo",
)


class Ranks:
    """The processes are kept from test to test, since starting them takes longer than most checks."""

    def __init__(self, folders):
        self.folders = folders
        self.processes = []

    def start(self):
        folder = self.folders.mktemp("ranks")
        self.logs = [folder / f"{rank}.log" for rank in range(2)]
        command = [sys.executable, HERE / "distributed_ranks.py", folder / "store"]
        for rank, log in enumerate(self.logs):
            with log.open("w") as errors:
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
                environment = os.environ | LOOPBACK | {"RANK": str(rank)}
                self.processes.append(subprocess.Popen(command, env=environment, text=True, **pipes))

    def stop(self):
        while self.processes:
            process = self.processes.pop()
            process.kill()
            process.communicate()

    def run(self, *check):
        if not self.processes:
            self.start()
        for process in self.processes:
            print(*check, file=process.stdin, flush=True)
        # `in` reads up to that line, past whatever gloo prints.
        if not all(["passed\n" in process.stdout for process in self.processes]):  # noqa: C419
            self.stop()
            pytest.fail("\n".join(log.read_text() for log in self.logs), pytrace=False)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    ranks = Ranks(tmp_path_factory)
    yield ranks
    ranks.stop()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("place", ["inside", "outside"])
@pytest.mark.parametrize("backend", ["native", slow("aot_eager"), slow("inductor")])
def test_ddp_follows_eagers_losses(ranks, backend, place):
    ranks.run("ddp", backend, place)


@pytest.mark.parametrize("place", ["inside", "outside", "whole"])
@pytest.mark.parametrize("backend", ["native", slow("aot_eager"), slow("inductor")])
def test_fully_shard_follows_eagers_losses(ranks, backend, place):
    ranks.run("fully_shard", backend, place)


@pytest.mark.parametrize("backend", ["native", "eager", "aot_eager"])
@pytest.mark.parametrize("check", ["one_rank_recompiles", "one_rank_fails_in_a_graph"])
def test_collectives_run_once_and_in_order(ranks, check, backend):
    ranks.run(check, backend)


def test_logs_name_the_rank(ranks):
    ranks.run("logs")
    for rank, log in enumerate(ranks.logs):
        assert any(
            f"[rank {rank}]" in line and "__compiled_fn_1" in line for line in log.read_text().split("\n")
        )


def torchrun(script):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={port}", script]
    environment = os.environ | LOOPBACK | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_gradients_are_sent_during_the_backward_pass():
    assert torchrun(HERE / "overlapping_ranks.py").count("overlapped") == 2


@pytest.mark.slow
def test_example_under_torchrun():
    assert "2 graphs on rank 0" in torchrun(HERE.parents[1] / "examples" / "distributed.py")
