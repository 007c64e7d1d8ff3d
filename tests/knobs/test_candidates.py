"""What each knob offers the search, and how configs that come to the same are made equal."""

import subprocess
import sys

import pytest

from autotune.config import check_config
from autotune.errors import Declined, UsageError
from autotune.knobs import KNOBS, switchable
from autotune.knobs.common.traded_flags import recognised_flags
from autotune.reports.summary import (
    PARTS,
    Environment,
    Finding,
    Loader,
    RankSummary,
    Setup,
    Summary,
)

FLAGS = {"batch_size": 8, "eval_batch_size": 8, "gradient_accumulation_steps": 4, "epochs": 4}


def baseline(device="cpu", loader=None, **setup):
    own = {"parallelism": "ddp", "micro_batches": 4, "gradient_syncs": 4, "flags": FLAGS}
    own |= {"optimizers": ["AdamW"], "convolutions": True}
    own["gradient_sizes_bytes"] = [4 << 20] * 40
    loaders = [Loader(dataset="Points", trains=True, batch_size=1, **loader or {})]
    budget = dict.fromkeys(PARTS, 1 / len(PARTS))
    ranks = [
        RankSummary(
            rank=rank, host="a", device=device, step_ms=1, budget_ms=budget, loaders=loaders
        )
        for rank in range(2)
    ]
    return Summary(
        verdict="",
        world_size=2,
        steps=10,
        step_ms=1,
        global_batch=64,
        environment=Environment(cpus=4),
        setup=Setup(**own | setup),
        ranks=ranks,
    )


def normalised(config, summary):
    for knob in KNOBS.values():
        knob.normalise(config, summary)
    return config


@pytest.mark.parametrize("key", KNOBS)
def test_candidates_are_values_of_the_key(key):
    for value in KNOBS[key].candidates(baseline("cuda:0", parameters=40 << 20, fsdp2=True)):
        assert check_config({key: value})
        assert "\n" not in KNOBS[key].hand_edit(value, {key: value})


@pytest.mark.parametrize("key", KNOBS)
@pytest.mark.parametrize("value", [None, -1, "other", [1], float("nan")])
def test_a_bad_value_is_refused_by_name(key, value):
    with pytest.raises(UsageError, match=f"`{key}` must be"):
        check_config({key: value})


@pytest.mark.parametrize(
    ("key", "summary", "reason"),
    [
        ("persistent_workers", baseline(loader={"iterable": True}), "IterableDataset"),
        ("pin_memory", baseline(), "GPU"),
        ("non_blocking", baseline(), "GPU"),
        ("cudnn_benchmark", baseline(), "GPU"),
        ("expandable_segments", baseline(), "GPU"),
        ("fsdp_prefetch", baseline(fsdp2=True), "GPU"),
        ("reshard_after_forward", baseline("cuda:0"), "fully_shard"),
        ("bucket_cap_mb", baseline(gradient_sizes_bytes=[64]), "same number of buckets"),
        ("static_graph", baseline(parallelism="fsdp"), "DistributedDataParallel"),
        ("defer_gradient_sync", baseline(gradient_syncs=1), "only once"),
        ("gradient_compression", baseline(comm_hook=True), "own communication hook"),
        ("precision", baseline(autocast_dtype="bfloat16"), "own autocast"),
        ("accumulation_steps", baseline(batch_norm=True), "BatchNorm"),
    ],
)
def test_the_baseline_may_rule_a_key_out(key, summary, reason):
    with pytest.raises(Declined, match=reason):
        KNOBS[key].candidates(summary)


def test_cuda_graphs_and_expandable_segments_wait_for_their_findings():
    def hopes(device, **evidence):
        summary = baseline(device)
        summary.findings = [
            Finding(kind=kind, severity="warning", ranks=[0], message="", evidence=evidence)
            for kind in ("launch_bound", "memory_pressure")
            if evidence
        ]
        return KNOBS["compile"].candidates(summary), KNOBS["expandable_segments"].gain(
            True, summary
        )

    assert hopes("cuda:0") == hopes("cpu", allocation_retries=0) == ([True], 0)
    modes, gain = hopes("cuda:0", allocation_retries=3)
    assert (modes, gain > 0) == ([True, "reduce-overhead"], True)


def test_non_blocking_copies_bring_pinning_with_them():
    assert normalised({"non_blocking": True}, baseline())["pin_memory"]
    assert "pin_memory" not in normalised(
        {"non_blocking": True}, baseline(loader={"pin_memory": 1})
    )


def test_only_workers_that_wait_may_outnumber_the_cores():
    def most(cpu_share):
        summary = baseline(loader={"workers_needed": 4, "cpu_share": cpu_share})
        return max(KNOBS["num_workers"].candidates(summary))

    assert (most(1.0), most(0.25)) == (2, 8)


def test_flags_are_recognised_by_name_and_by_what_was_measured():
    assert recognised_flags(baseline()) == ["batch_size", "gradient_accumulation_steps"]
    assert recognised_flags(baseline(flags=FLAGS | {"batch_size": 32})) is None
    assert KNOBS["accumulation_steps"].candidates(baseline()) == [1, 2, 8, 16]
    assert KNOBS["accumulation_steps"].candidates(baseline(flags={})) == [8, 16]


@pytest.mark.parametrize(
    ("flags", "found"),
    [
        ({"batch_size": 8, "accum": 8}, ["batch_size", "accum/2"]),
        ({"global_batch": 16, "optim.accum": 4}, ["global_batch/2", "optim.accum"]),
        ({"b": 16, "train.batch": 8, "val.batch": 8, "accum": 4}, ["train.batch", "accum"]),
        ({"global_batch": 64, "accum": 4}, None),
    ],
)
def test_a_flag_may_count_over_all_ranks(flags, found):
    assert recognised_flags(baseline(flags=flags)) == found


def test_flags_that_the_user_names_get_their_ranks_from_the_baseline():
    config = {"accumulation_steps": 1, "accumulation_args": ["rows", "per-update"]}
    summary = baseline(flags={"rows": 8, "per_update": 8})
    for _ in range(2):
        assert normalised(config, summary)["accumulation_args"] == ["rows", "per-update/2"]
    edit = KNOBS["accumulation_steps"].hand_edit_on(1, config, summary)
    assert edit.endswith("set rows to 32 and per_update to 2")


def test_a_trade_needs_consent_unless_the_loop_counts_only_updates_and_has_its_stock_loss():
    knob, summary = KNOBS["accumulation_steps"], baseline()
    trade = normalised({"accumulation_steps": 1}, summary)
    effects = {}
    for custom in (None, True, False):
        summary.environment.custom_trainer_loss = custom
        effects[custom] = knob.effect_on(1, trade, summary)
    assert list(effects.values()) == ["recounted", "recounted", "resampled"]
    assert knob.effect(8, {"accumulation_steps": 8}) == "resampled"


def test_configs_that_come_to_the_same_are_equal():
    idle = {"num_workers": 0, "prefetch_factor": 4, "precision": "fp32", "accumulation_steps": 4}
    assert normalised(idle | {"script_args": {"epochs": 4}}, baseline()) == {}
    merged = normalised({"accumulation_steps": 1, "defer_gradient_sync": True}, baseline())
    assert merged == {"accumulation_steps": 1, "accumulation_args": recognised_flags(baseline())}
    split = {"accumulation_steps": 8, "accumulation_args": []}
    assert normalised(dict(split), baseline()) == split


def test_the_knobs_import_without_torch():
    code = "import sys, autotune.knobs.by_hand; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    "config",
    [
        {"activation_checkpointing": True},
        {"bucket_cap_mb": 2},
        {"accumulation_steps": 4, "accumulation_args": []},
    ],
)
def test_what_a_compiled_graph_would_hide_cannot_switch_beside_compile(config):
    assert switchable(config, baseline()) == config
    assert switchable(config | {"compile": True}, baseline()) == {"compile": True}


@pytest.mark.parametrize(
    ("key", "workers", "declined"),
    [("num_workers", 0, True), ("num_workers", 1, False), ("pin_memory", 1, True)],
)
def test_batches_that_are_on_the_gpu_get_no_first_workers_and_no_pinning(key, workers, declined):
    summary = baseline("cuda:0", {"on_device": True, "num_workers": workers})
    if declined:
        with pytest.raises(Declined, match="puts batches on the GPU"):
            KNOBS[key].candidates(summary)
    else:
        assert KNOBS[key].candidates(summary)
