"""Two updates under DDP, and then the function that the first argument names, and one more."""

import contextlib
import copy
import os
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

CASE, RANK = sys.argv[1], int(os.environ["RANK"])


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))

    def forward(self, hidden, skip=None, repeats=0):
        for _ in range(repeats):
            hidden = self.layers[0](hidden)
        for number, layer in enumerate(self.layers):
            hidden = hidden if number == skip else layer(hidden).tanh()
        return hidden


dist.init_process_group("gloo")
torch.manual_seed(0)
inputs = torch.randn(2, 4, 6)[RANK]
network = Network()
model = DistributedDataParallel(network, find_unused_parameters=CASE == "other_branch")
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)


def update(extra=0, **options):
    optimizer.zero_grad()
    (model(inputs, **options).square().mean() + extra).backward()
    optimizer.step()


def l2_term():
    update(sum(parameter.square().sum() for parameter in model.parameters()))


def gradient_penalty():
    output = model(inputs.requires_grad_()).sum()
    torch.autograd.grad(output, inputs, create_graph=True)


def other_branch():
    update(skip=1)
    update(skip=RANK)


def one_rank_repeats_a_layer():
    update(repeats=RANK)


def changes_weights_in_forward():
    def limit(layer, inputs):
        layer.weight.data.clamp_(-0.1, 0.1)

    for _ in range(3):
        update()
    network.layers[1].register_forward_pre_hook(limit)


def hides_its_output():
    class Policy(nn.Linear):
        def forward(self, hidden):
            return torch.distributions.Normal(super().forward(hidden), 1)

    DistributedDataParallel(Policy(6, 6))(inputs).log_prob(inputs).sum().backward()


def retries_a_pass():
    with contextlib.suppress(RuntimeError):
        model(inputs[:, :2])


def one_rank_changes_weights():
    if RANK == 0:
        nn.init.zeros_(network.layers[0].weight)


def one_rank_calls_the_wrapper():
    if RANK == 0:
        model(inputs)
        model(inputs)


def one_rank_steps():
    if RANK == 0:
        optimizer.step()
    dist.barrier()


def one_rank_ends():
    if RANK == 1:
        sys.exit(0)


def one_rank_raises():
    if RANK == 1:
        raise KeyError("its own error")


def local_steps():
    with model.no_sync():
        update()


def uneven_inputs():
    with model.join():
        update()


def own_hook():
    model.register_comm_hook(None, allreduce_hook)


def own_optimizer():
    class Normalised(torch.optim.SGD):
        def step(self):
            super().step()

    Normalised(model.parameters()).step()


def reads_state():
    for parameter in model.parameters():
        optimizer.state[parameter]["exp_avg"]


def casts_and_goes_on():
    network.double().float()


def saves_after_a_rank_died():
    Path("last.pt").write_text("the last checkpoint")
    dist.barrier()
    if RANK == 1:
        os._exit(0)
    time.sleep(1)
    torch.save({"model": network, "optimizer": optimizer}, "last.pt")


def saves_in_finally():
    try:
        raise KeyError("its own error")
    finally:
        if RANK == 0:
            time.sleep(1)
            torch.save([network.state_dict(), optimizer.state_dict()], "last.pt")


def saves_in_every_way():
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id="dcp")
    update()
    state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id="dcp")
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    handed = network.state_dict()
    update()
    if RANK == 0:
        writer = threading.Thread(target=torch.save, args=(handed, "thread.pt"))
        writer.start()
        writer.join()
        assert list(torch.load("thread.pt")) == list(handed)
        objects = {"layers": network.layers, "optimizer": optimizer, "handed": handed}
        torch.save({**objects, "copy": copy.deepcopy(network).layers}, "objects.pt")
        torch.save(network.half().state_dict(), "half.pt")
    sys.exit(0)


update()
update()
globals()[CASE]()
update()
