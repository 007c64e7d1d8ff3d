"""The CUDA clock and memory paths, on one GPU with one NCCL rank."""

import pytest

from support.profiles import check_budget, profile

pytestmark = pytest.mark.gpu

WIDTH, BATCH = 2048, 256
PARAMETER_BYTES = 4 * 2 * (WIDTH * WIDTH + WIDTH)
SCRIPT = f"""
    import gc, sys, time
    import torch, torch.distributed as dist
    from torch import nn
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    class Samples(torch.utils.data.Dataset):
        def __len__(self):
            return 1 << 20

        def __getitem__(self, index):
            if index % {BATCH} == 0 and torch.utils.data.get_worker_info():
                gc.collect(1)
            return torch.ones({WIDTH})

    class Busy(nn.Module):
        def forward(self, inputs):
            torch.cuda._sleep(int(sys.argv[2]))
            return inputs

    torch.cuda.set_device(0)
    dist.init_process_group("nccl")
    width = {WIDTH}
    model = nn.Sequential(nn.Linear(width, width), nn.ReLU(), Busy(), nn.Linear(width, width))
    wrap = dict(ddp=nn.parallel.DistributedDataParallel, fsdp1=FullyShardedDataParallel)
    model = wrap.get(sys.argv[1], fully_shard)(model.cuda())
    optimizer = torch.optim.AdamW(model.parameters())
    samples = torch.utils.data.Subset(Samples(), range(5 * {BATCH}))
    loader = torch.utils.data.DataLoader(samples, {BATCH}, num_workers=1, pin_memory=True)
    while True:
        for inputs in loader:
            model(inputs.cuda(non_blocking=True)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
"""
# No GPU runs at 4 GHz, so this many cycles take at least 50 ms.
CYCLES, BUSY_MS = 200_000_000, 50


def test_the_budget_follows_the_device_while_the_host_runs_ahead(jobs):
    # In its first ten forward passes, DDP waits for the device to log its own times.
    summary, output = profile(jobs, jobs.script(SCRIPT), "ddp", CYCLES, ranks=1, warmup=12)
    check_budget(summary, forward=BUSY_MS)
    (rank,) = summary.ranks
    assert rank.device == "cuda:0"
    assert rank.host_ms["forward"] < rank.budget_ms["forward"] / 2
    assert summary.global_batch == BATCH
    # The second epoch's worker is forked from a rank that records events, and collects garbage.
    assert "autotune: warning" not in output


def test_memory_comes_from_the_allocator(jobs):
    summary, _ = profile(jobs, jobs.script(SCRIPT), "ddp", 0, ranks=1)
    memory = summary.ranks[0].memory
    assert memory.parameter_bytes == PARAMETER_BYTES
    assert memory.optimizer_bytes == pytest.approx(2 * PARAMETER_BYTES, rel=0.01)
    assert memory.activation_bytes is not None
    assert 4 * PARAMETER_BYTES <= memory.peak_bytes <= memory.reserved_bytes
    assert memory.reserved_bytes < memory.process_bytes <= memory.capacity_bytes


@pytest.mark.parametrize("wrapper", ["fsdp1", "fsdp2"])
def test_a_script_s_own_fsdp_is_recognised(jobs, wrapper):
    summary, _ = profile(jobs, jobs.script(SCRIPT), wrapper, CYCLES, ranks=1)
    check_budget(summary, forward=BUSY_MS / 2)
    assert (summary.setup.parallelism, summary.global_batch) == ("fsdp", BATCH)
