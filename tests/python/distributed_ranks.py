"""One rank of test_distributed.py. Given the store's file, it runs each check that is named on stdin."""

import contextlib
import datetime
import os
import sys
import traceback

import torch
import torch.distributed as dist
from small_transformer import Transformer, train
from torch.distributed import _functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import torchtrace

RANK = int(os.environ["RANK"])


def graphs():
    return [stub.graph for stub in torchtrace.stubs() if stub.kind == "compiled"]


def assert_same_losses(model, reference, steps=20):
    assert_close(train(model, steps, seed=RANK), train(reference, steps, seed=RANK), rtol=1e-4, atol=0)


def ddp(backend, place):
    optimize = torchtrace.optimize(backend)
    if place == "inside":
        model = DistributedDataParallel(optimize(Transformer()))
    else:
        model = optimize(DistributedDataParallel(Transformer()))
    assert_same_losses(model, DistributedDataParallel(Transformer()))
    of_the_model = [gm for gm in graphs() if "linear" in gm.code]
    assert 1 <= len(of_the_model) <= 2, torchtrace.stubs()


def fully_shard(backend, place):
    from torch.distributed import device_mesh, fsdp

    mesh = device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))

    def shard(module):
        return fsdp.fully_shard(module, mesh=mesh)

    def sharded(prepare_block=shard):
        model = Transformer(depth=2)
        for index, block in enumerate(model.blocks):
            model.blocks[index] = prepare_block(block)
        return shard(model)

    optimize = torchtrace.optimize(backend, dynamic=True)
    if place == "whole":
        model = optimize(sharded())
    else:
        inner, outer = (optimize, shard) if place == "inside" else (shard, optimize)
        model = sharded(lambda block: outer(inner(block)))
    assert_same_losses(model, sharded(), steps=4)
    assert any("scaled_dot_product_attention" in gm.code for gm in graphs()), torchtrace.stubs()


@contextlib.contextmanager
def exactly(collectives):
    count = dist.group.WORLD._get_sequence_number_for_group
    before = count()
    yield
    assert count() - before == collectives


def all_reduce_operator(x):
    operators = torch.ops._c10d_functional
    return operators.wait_tensor(operators.all_reduce(x, "sum", dist.group.WORLD.group_name))


@torchtrace.allow_in_graph
def hidden_all_reduce(x):
    return all_reduce_operator(x) * 2


def one_rank_recompiles(backend):
    def communicate(x, label):
        total = x.sin() * len(label)
        dist.all_reduce(total)
        all_reduce_operator(total.cos())  # its result is unused, but the other rank waits for it
        largest = functional.all_reduce(total + RANK, "max", dist.group.WORLD) * 2
        work = dist.broadcast(total, src=1, async_op=True)
        work.wait()
        return hidden_all_reduce(all_reduce_operator(largest + total)) + 1

    optimized = torchtrace.optimize(backend)(communicate)
    for step in range(3):
        x, label = torch.rand(4) + RANK, "a" * (1 + step * RANK)
        with exactly(6):
            got = optimized(x, label)
        assert_close(got, communicate(x, label))
    assert not any("all_reduce" in gm.code for gm in graphs())
    has_recompiled = sum(".sin()" in gm.code for gm in graphs()) > 1
    assert has_recompiled == (RANK == 1)


def one_rank_fails_in_a_graph(backend):
    def lookup(x, index):
        total = all_reduce_operator(x + 1)
        try:
            found = total[index] * 2
        except IndexError:
            found = total[:1]
        return all_reduce_operator(found)

    optimized = torchtrace.optimize(backend)(lookup)
    for position in (0, 9 * RANK, 1):
        arguments = torch.arange(3.0), torch.tensor([position])
        with exactly(2):
            got = optimized(*arguments)
        assert_close(got, lookup(*arguments))


def logs():
    torchtrace.set_logs("stubs")
    torchtrace.optimize()(lambda x: x + 1)(torch.ones(1))
    torchtrace.set_logs("")


def main():
    timeout = datetime.timedelta(seconds=300)
    dist.init_process_group("gloo", f"file://{sys.argv[1]}", timeout, world_size=2, rank=RANK)
    for line in sys.stdin:
        check, *arguments = line.split()
        torchtrace.reset()
        try:
            globals()[check](*arguments)
        except Exception:
            traceback.print_exc()
            os._exit(1)  # at once, so that the other rank stops waiting
        print("passed", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
