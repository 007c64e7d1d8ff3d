import pytest

TASK = """
    import copy, torch, torch.distributed as dist
    from torch import nn
    from torch.nn.parallel import DistributedDataParallel as DDP

    class Task(nn.Module):
        def __init__(self, model, other):
            super().__init__()
            self.model, self.other = model, other

        def forward(self, x):
            with torch.no_grad():
                target = self.other(x)
            return (self.model(x) - target).square().mean()

    dist.init_process_group("gloo")
    net = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    teacher = nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 8))
    {}
    optimizer = torch.optim.SGD(task.parameters(), 0.1)
    while True:
        task(torch.ones(2, 8)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
"""
LAYER = 72


@pytest.mark.parametrize(
    ("setup", "trained_layers"),
    [
        ("task = Task(DDP(net), copy.deepcopy(net))", 2),
        ("task = Task(net, copy.deepcopy(net))", 2),
        ("task = DDP(Task(net, copy.deepcopy(net).requires_grad_(False)))", 2),
        ("net[0].requires_grad_(False); task = Task(DDP(net), teacher)", 1),
        ("net[0].requires_grad_(False); task = net", 1),
    ],
)
def test_a_copy_or_a_teacher_is_no_part_of_the_model_and_a_frozen_layer_is(
    jobs, setup, trained_layers
):
    (record,) = jobs.records(jobs.script(TASK.format(setup)), ranks=1)
    assert record.model.parameters == trained_layers * LAYER
    assert record.model.gradient_sizes_bytes == [256, 32] * trained_layers
    assert record.memory.parameter_bytes == 2 * LAYER * 4
