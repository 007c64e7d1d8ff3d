"""`fused_optimizer`, `channels_last`, `activation_checkpointing` and `compile`."""

import pytest
from torch import nn

from autotune.config import check_config
from autotune.errors import Declined
from autotune.knobs.by_hand import by_hand
from autotune.remedies.blocks import blocks_to_recompute
from autotune.verification import Verifier
from support.knobs import CLASSIFIER, FOLDER, declined, reports, same_weights, toy_script

slow = pytest.mark.slow
PICTURES = FOLDER / "pictures.py"
FUSED, LAYOUT = {"fused_optimizer": True}, {"channels_last": True}
RECOMPUTE, COMPILE = {"activation_checkpointing": True}, {"compile": True}


def plain_and_tuned(jobs, config, *words):
    plain, tuned = (reports(jobs, PICTURES, *words, config=each)[0] for each in ({}, config))
    assert tuned["keys"] == plain["keys"]
    assert tuned["weights"] == same_weights(plain, within=1e-4)
    return plain, tuned


def test_adam_runs_its_fused_kernel(jobs):
    plain, tuned = plain_and_tuned(jobs, FUSED, "--habit=profile")

    assert (plain["fused"], tuned["fused"]) == (False, True)


def test_activations_are_channels_last(jobs):
    plain, tuned = plain_and_tuned(jobs, LAYOUT)

    assert (plain["channels_last"], tuned["channels_last"]) == (False, True)


def test_blocks_run_again_with_the_same_dropout_and_batch_norm_counts_once(jobs):
    plain, tuned = plain_and_tuned(jobs, RECOMPUTE, "--habit=dropout")

    assert tuned["calls"] == 2 * plain["calls"]


@slow
def test_recomputing_keeps_fewer_activations(jobs):
    plain, tuned = plain_and_tuned(jobs, RECOMPUTE, "--habit=count-activations")

    assert tuned["saved_bytes"] < plain["saved_bytes"] / 2


@slow
@pytest.mark.parametrize(
    ("others", "backend"),
    [({}, ""), (RECOMPUTE | LAYOUT | FUSED, "aot_eager")],
    ids=["alone", "all"],
)
def test_the_model_is_compiled_and_keeps_its_keys(jobs, monkeypatch, others, backend):
    monkeypatch.setenv("TOY_COMPILER", backend)

    plain, tuned = plain_and_tuned(jobs, COMPILE | others)

    assert (plain["graphs"], tuned["graphs"], tuned["calls"]) == (0, 1, 0)


@slow
def test_checkpoints_go_both_ways_between_layouts_and_kernels(jobs):
    tuned = FUSED | LAYOUT
    for name, config in (("plain.pt", {}), ("tuned.pt", tuned)):
        jobs.train(PICTURES, "--save", name, config=config)
    expected = reports(jobs, PICTURES, "--resume=plain.pt")[0]

    there = reports(jobs, PICTURES, "--resume=plain.pt", "--habit=profile", config=tuned)[0]
    back = reports(jobs, PICTURES, "--resume=tuned.pt")[0]

    assert there["fused"]
    assert there["weights"] == same_weights(expected, within=1e-4)
    assert back["weights"] == same_weights(expected, within=1e-4)


@slow
def test_safetensors_still_saves(jobs):
    safetensors = pytest.importorskip("safetensors.torch")
    script = toy_script(
        jobs,
        """
        from safetensors.torch import save_file
        model = nn.Conv2d(3, 4, 2)
        model(torch.ones(1, 3, 2, 2)).sum().backward()
        torch.optim.SGD(model.parameters()).step()
        save_file(model.state_dict(), "model.safetensors")
        toy.report(weight=model.weight.tolist(), contiguous=model.weight.is_contiguous())
        """,
    )

    (seen,) = reports(jobs, script, ranks=1, config=LAYOUT)

    assert not seen["contiguous"]
    assert safetensors.load_file("model.safetensors")["weight"].tolist() == seen["weight"]


@pytest.mark.parametrize(
    ("config", "words", "reason"),
    [
        (FUSED, [CLASSIFIER], "neither torch's Adam"),
        (LAYOUT, [PICTURES, "--habit=view"], "Use `.reshape`"),
        (RECOMPUTE, [PICTURES, "--habit=python-chance"], "draws from `random`"),
        pytest.param(RECOMPUTE, [PICTURES, "--habit=spectral-norm"], "twice", marks=slow),
        pytest.param(RECOMPUTE, [PICTURES, "--habit=in-place"], "in place", marks=slow),
    ],
)
def test_what_cannot_be_done_is_declined(jobs, config, words, reason):
    message = declined(jobs, *words, config=config)

    assert f"`{next(iter(config))}`" in message
    assert reason in message


@slow
@pytest.mark.parametrize(
    ("variables", "reason"),
    [({"TORCHDYNAMO_DISABLE": "1"}, "found no graph"), ({"CXX": "absent"}, "torch.compile failed")],
)
def test_compile_is_never_silently_left_out(jobs, monkeypatch, variables, reason):
    monkeypatch.setenv("TORCHINDUCTOR_FORCE_DISABLE_CACHES", "1")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    assert reason in declined(jobs, PICTURES, config=COMPILE, ranks=1, cold=True)


@slow
def test_the_lines_by_hand_do_the_same_and_false_refuses_them(jobs):
    config = FUSED | LAYOUT | RECOMPUTE
    jobs.script(by_hand(config | COMPILE), "by_hand.py")
    for source in (PICTURES, FOLDER / "toy.py"):
        jobs.script(source.read_text(), source.name)
    own = {"fused_optimizer": "fused_adamw", "channels_last": "channels_last"}
    own["activation_checkpointing"] = "recomputed"
    words = ["pictures.py"]

    edited = reports(jobs, *words, *(f"--own={name}" for name in own.values()))[0]
    tuned = reports(jobs, *words, config=config)[0]

    assert edited.pop("weights") == same_weights(tuned, within=1e-6)
    assert edited == {key: tuned[key] for key in edited}
    for key, name in own.items():
        assert "itself" in declined(jobs, *words, f"--own={name}", config={key: False})
    assert reports(jobs, *words, "--own=compiled", config={"compile": False})[0]["graphs"] == 0


@slow
def test_verify_passes_them_together_under_dropout(jobs):
    target = jobs.target(PICTURES, "--habit=dropout")
    verifier = Verifier(target, jobs.new_folder())

    result = verifier.check(FUSED | LAYOUT | RECOMPUTE | {"gradient_as_bucket_view": True})

    assert result.passed, result.verdict


def test_blocks_are_the_outermost_elements_with_several_layers():
    def block():
        return nn.Sequential(nn.Linear(2, 2), nn.ReLU())

    stage = nn.Sequential(block(), block())
    model = nn.Sequential(nn.Linear(2, 2), stage, nn.Sequential(nn.ReLU(), nn.Dropout()), block())

    assert blocks_to_recompute(model) == [*stage, model[3]]
    assert not blocks_to_recompute(block())


def test_fsdp_rules_out_another_layout():
    with pytest.raises(Declined, match="channels_last"):
        check_config(LAYOUT | {"sharding": "zero3"})


@pytest.mark.gpu
@pytest.mark.parametrize("config", [FUSED | LAYOUT | RECOMPUTE, COMPILE], ids=str)
def test_on_a_gpu(jobs, monkeypatch, config):
    monkeypatch.setenv("TOY_DEVICE", "cuda")
    target = jobs.target(PICTURES, "--habit=dropout")

    result = Verifier(target, jobs.new_folder()).check(config)

    assert result.passed, result.verdict


def test_a_block_that_counts_its_calls_is_not_recomputed(jobs):
    script = toy_script(
        jobs,
        """
        def forward(self, hidden):
            self.calls = getattr(self, "calls", 0) + 1
            return self.linear(self.norm(hidden)) * min(1, self.calls / 20)

        toy.Block.forward = forward
        model = toy.Network()
        model(torch.ones(2, toy.FEATURES)).sum().backward()
        torch.optim.SGD(model.parameters()).step()
        """,
    )
    assert "Block sets `calls`" in declined(jobs, script, config=RECOMPUTE, ranks=1)


CONTRASTIVE = """
    import sys
    from torch.distributed import all_gather

    class Contrastive(nn.Linear):
        def forward(self, inputs):
            own = super().forward(inputs)
            every = [torch.zeros_like(own) for _ in range(dist.get_world_size())]
            all_gather(every, own)
            every[dist.get_rank()] = own
            features = torch.cat(every)
            return (features @ features.T).logsumexp(1).mean()

    torch.manual_seed(0)
    model = Contrastive(4, 4)
    if "remedy" in sys.argv:
        from autotune.remedies.compiled import compile_training
        compile_training(model)
    if "by-hand" in sys.argv:
        from by_hand import compiled
        compiled(model)
    model = DDP(model)
    torch.manual_seed(1 + dist.get_rank())
    model(torch.randn(3, 4)).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    toy.report(gradient=model.module.weight.grad.flatten().tolist(), graphs=graphs)
"""


@slow
@pytest.mark.parametrize("way", ["key", "remedy", "by-hand"])
def test_compiling_sends_no_gradient_through_a_collective(jobs, monkeypatch, way):
    monkeypatch.setenv("TOY_COMPILER", "aot_eager")
    script, config = toy_script(jobs, CONTRASTIVE), COMPILE if way == "key" else {}
    (jobs.project / "by_hand.py").write_text(by_hand(COMPILE))

    plain, tuned = reports(jobs, script)[0], reports(jobs, script, way, config=config)[0]

    assert tuned["graphs"] > 0
    assert tuned["gradient"] == pytest.approx(plain["gradient"], abs=1e-6)
