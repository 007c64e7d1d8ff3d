"""A view that the script keeps follows training, and what it writes there is trained on."""

import pytest

from support.knobs import reports, same_weights, toy_script

KEEPS_VIEWS = """
    network = nn.Sequential(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, toy.CLASSES))
    first, last = network[0], network[2]
    views = {"slice before": first.weight.detach()[1:], "array before": first.bias.detach().numpy()}
    model = DDP(network)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    batches, seen = toy.epochs(toy.loader_of(toy.Points())), {}
    views |= {"transposed": last.weight.T, "saved": network.state_dict()["2.weight"][0]}
    array = last.weight.detach().numpy()
    for step in range(4):
        optimizer.zero_grad(set_to_none=False)
        toy.loss_of(model, next(batches)).backward()
        optimizer.step()
        if step == 0 and rank == 0:
            views["moment"] = optimizer.state[last.weight]["exp_avg"][1]
            views["gradient"] = last.weight.grad.view(-1)
        if step == 1:
            array[0] = 0
            views["slice before"][0] = 1
        for name, view in views.items():
            seen.setdefault(name, []).append(float(abs(view).sum()))
    toy.report(network, seen=seen)
"""


@pytest.mark.parametrize("value", ["zero3", pytest.param("tensor", marks=pytest.mark.slow)])
def test_kept_views_act_as_under_ddp(jobs, value):
    script = toy_script(jobs, KEEPS_VIEWS)

    plain, sharded = (reports(jobs, script, config=each) for each in ({}, {"sharding": value}))

    for own, other in zip(plain, sharded, strict=True):
        assert other["weights"] == same_weights(own, within=1e-4)
        for name, sums in own["seen"].items():
            assert len(set(sums)) == len(sums)
            assert other["seen"][name] == pytest.approx(sums, rel=1e-4), name
