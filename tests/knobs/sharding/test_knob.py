"""What the key tells the search, and how a model and its ranks are divided."""

import pytest
from torch import nn

from autotune.config import check_config
from autotune.errors import Declined
from autotune.knobs import KNOBS
from autotune.knobs.sharding.fsdp.mesh import hybrid_shape
from autotune.remedies.blocks import blocks_to_shard
from autotune.reports.summary import Environment, RankSummary, Setup, Summary

KNOB = KNOBS["sharding"]
ON_ONE_NODE = ["zero1", "zero3", "zero2", "tensor"]


def profiled(hosts="aa", **setup):
    return Summary(
        verdict="",
        world_size=len(hosts),
        steps=1,
        step_ms=1,
        environment=Environment(),
        setup=Setup(**{"parallelism": "ddp", "optimizers": ["AdamW"]} | setup),
        ranks=[
            RankSummary(rank=rank, host=host, device="cpu", step_ms=1, budget_ms={})
            for rank, host in enumerate(hosts)
        ],
    )


@pytest.mark.parametrize(
    ("baseline", "values"),
    [
        (profiled("aaaa"), ON_ONE_NODE),
        (profiled("ab"), ON_ONE_NODE),
        (profiled("aabb"), ["zero1", "zero3", "zero2", "hybrid", "tensor"]),
        (profiled(compiled=True), ["zero1", "zero3", "zero2"]),
        (profiled(comm_hook=True), ["zero1"]),
        (profiled(optimizers=["Muon", "AdamW"]), ["zero1"]),
    ],
)
def test_candidates(baseline, values):
    assert KNOB.candidates(baseline) == values


@pytest.mark.parametrize(
    ("baseline", "reason"),
    [
        (profiled("a"), "single rank"),
        (profiled(parallelism="none"), "DistributedDataParallel"),
        (profiled(parallelism="fsdp"), "shards its model itself"),
        (profiled(optimizers=["ZeroRedundancyOptimizer"]), "shards its optimizer itself"),
        (profiled(optimizers=["LBFGS"]), "LBFGS"),
    ],
)
def test_declines_what_the_baseline_rules_out(baseline, reason):
    with pytest.raises(Declined, match=reason):
        KNOB.candidates(baseline)


def test_ddp_keys_go_with_zero1_only():
    tuned = {"bucket_cap_mb": 5, "defer_gradient_sync": True, "num_workers": 2}
    check_config({"sharding": "zero1", **tuned})
    with pytest.raises(Declined, match=r"`sharding`.*`bucket_cap_mb`"):
        check_config({"sharding": "zero3", **tuned})
    for value, expected in [
        ("none", tuned),
        ("zero1", {"sharding": "zero1", **tuned}),
        ("zero3", {"sharding": "zero3", "num_workers": 2}),
    ]:
        KNOB.normalise(config := {"sharding": value, **tuned}, profiled())
        assert config == expected


def test_tensor_is_searched_on_request_and_keeps_ddps_buckets():
    assert [value for value in ON_ONE_NODE if KNOB.held_back(value, None)] == ["tensor"]
    with pytest.raises(Declined, match=r"tensor does not go with `compile`"):
        check_config({"sharding": "tensor", "compile": True})
    config = {"sharding": "tensor", "bucket_cap_mb": 5, "defer_gradient_sync": True}
    KNOB.normalise(config, profiled())
    assert check_config(config) == {"sharding": "tensor", "bucket_cap_mb": 5}


def block_names(model):
    names = {module: name for name, module in model.named_modules()}
    return [names[block] for block in blocks_to_shard(model)]


def test_blocks_are_the_repeated_parts():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    assert block_names(nn.TransformerEncoder(layer, 2)) == ["layers.0", "layers.1"]


def test_a_large_stage_is_split_and_a_tiny_layer_is_not_a_block():
    stage = nn.Sequential(nn.Linear(99, 99), nn.LayerNorm(2), nn.Linear(99, 99))
    small_stage = nn.Sequential(nn.Linear(9, 9), nn.Linear(9, 9))
    assert block_names(nn.Sequential(stage, small_stage)) == ["0.0", "0.2", "1"]


def test_layers_that_share_a_weight_stay_with_the_root():
    first, middle, last = (nn.Linear(4, 4) for _ in range(3))
    last.weight = first.weight
    assert block_names(nn.Sequential(first, middle, last)) == ["1"]
    assert block_names(nn.Sequential(first, middle, first)) == ["1"]


def test_a_part_without_a_forward_is_no_block():
    pairs = (nn.ModuleList([nn.Linear(4, 4)]) for _ in range(5))
    assert block_names(nn.ModuleList(pairs)) == [f"{number}.0" for number in range(5)]


def test_a_single_layer_in_a_dict_is_no_block():
    parts = {"words": nn.Embedding(4, 4), "body": nn.Sequential(nn.Linear(2, 2, bias=False))}
    assert block_names(nn.ModuleDict(parts)) == ["body"]


@pytest.mark.parametrize(
    ("nodes", "shape"),
    [("aaaa", (2, 2)), ("a" * 9, (3, 3)), ("aaabbb", (2, 3)), ("aabbcc", (3, 2))],
)
def test_hybrid_shards_within_a_node(nodes, shape):
    assert hybrid_shape(list(nodes)) == shape


@pytest.mark.parametrize("nodes", ["aa", "aaa", "abcd", "aaab", "abab", "aabbb"])
def test_hybrid_declines_other_layouts(nodes):
    with pytest.raises(Declined, match="hybrid needs"):
        hybrid_shape(list(nodes))
