"""Run by torchrun: gradients are eager's, and are sent while the backward pass still computes."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import device_mesh, fsdp
from torch.nn.parallel import DistributedDataParallel

import torchtrace


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(1024, 1024), nn.GELU()) for _ in range(4)))


def ddp():
    return DistributedDataParallel(network(), bucket_cap_mb=4)


def sharded():
    model, mesh = network(), device_mesh.init_device_mesh("cpu", (2,))
    for module in (*model, model):
        fsdp.fully_shard(module, mesh=mesh)
    return model


def gradients_after_steps(model, run):
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        model.zero_grad()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            run(torch.randn(16, 1024))
    gradients = [each.grad for each in model.parameters()]
    return [each.to_local() if hasattr(each, "to_local") else each for each in gradients], profile.events()


def check(build, is_whole_step):
    eager, ours = build(), build()
    optimize = torchtrace.optimize()
    forward = ours if is_whole_step else optimize(ours)

    def step(x):
        forward(x).square().sum().backward()

    expected, _ = gradients_after_steps(eager, lambda x: eager(x).square().sum().backward())
    actual, events = gradients_after_steps(ours, optimize(step) if is_whole_step else step)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)

    names = [event.name for event in sorted(events, key=lambda event: event.time_range.start)]
    first_sent = next(i for i, name in enumerate(names) if name.startswith("c10d::") and "reduce" in name)
    assert names[first_sent:].count("product") >= 3, names
    torchtrace.reset()


dist.init_process_group("gloo")
for build in (ddp, sharded):
    for is_whole_step in (False, True):
        check(build, is_whole_step)
print("overlapped", flush=True)
dist.destroy_process_group()
