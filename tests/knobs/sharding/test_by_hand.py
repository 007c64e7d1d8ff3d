import pytest
import torch

from autotune.knobs.by_hand import by_hand

SCRIPT = """
    import sys
    import torch
    import torch.distributed as dist
    from torch import nn
    from torch.nn.parallel import DistributedDataParallel
    import by_hand

    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    network = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))
    edited = sys.argv[1] == "edited"
    if edited and hasattr(by_hand, "shard"):
        model = by_hand.shard(network, [network[0], network[2]])
    elif edited and hasattr(by_hand, "split"):
        model = by_hand.split(network, [(network[0], network[2])])
    else:
        model = DistributedDataParallel(network)
    groups = [{"params": network[0].parameters(), "lr": 0.1}, {"params": network[2].parameters()}]
    optimizer = torch.optim.AdamW(groups, lr=0.01)
    if edited and hasattr(by_hand, "sharded"):
        optimizer = by_hand.sharded(optimizer)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(5, 4)).square().mean().backward()
        optimizer.step()
    state = by_hand.whole_state(model, optimizer) if edited else {"model": network.state_dict()}
    if dist.get_rank() == 0:
        torch.save(state, f"{sys.argv[1]}.pt")
    dist.barrier()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("value", "ranks"), [("zero1", 2), ("zero3", 2), ("hybrid", 4), ("tensor", 2)]
)
def test_the_lines_do_what_the_key_does(jobs, value, ranks):
    jobs.script(by_hand({"sharding": value}), "by_hand.py")
    script = jobs.script(SCRIPT)
    jobs.train(script, "edited", ranks=ranks)
    jobs.train(script, "tuned", ranks=ranks, config={"sharding": value})
    edited = torch.load("edited.pt")
    torch.testing.assert_close(edited["model"], torch.load("tuned.pt")["model"])
    shapes = [state["exp_avg"].shape for state in edited["optimizer"]["state"].values()]
    assert sorted(shapes) == sorted(weight.shape for weight in edited["model"].values())
