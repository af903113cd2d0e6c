"""Trains an optimized model under DistributedDataParallel, on batches of changing length.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/distributed.py [BACKEND]
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torchtrace


def main() -> None:
    backend = sys.argv[1] if len(sys.argv) > 1 else "native"
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)  # each rank has its own data; DDP gives all of them rank 0's weights

    model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 1)).to(device)
    model = DistributedDataParallel(torchtrace.optimize(backend)(model))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

    for step in range(41):
        inputs = torch.randn(16, 4 + step % 5, 8, device=device)
        loss = nn.functional.mse_loss(model(inputs), inputs.sum(-1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            total = loss.detach()
            dist.all_reduce(total)
            if rank == 0:
                print(f"step {step}: loss {total / dist.get_world_size():.3f}")

    if rank == 0:
        print(f"{sum(stub.kind == 'compiled' for stub in torchtrace.stubs())} graphs on rank 0")
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" not in os.environ:
        sys.exit(__doc__)
    main()
