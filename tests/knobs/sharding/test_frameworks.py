"""Frameworks build DDP, evaluate and save in their own ways, and some start their own ranks."""

import pytest
import torch

TRAINER = """
    import sys, torch
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

    set_seed(0)
    sizes = dict(vocab_size=64, n_positions=16, n_embd=16, n_layer=2, n_head=2)
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (64, 16))]
    arguments = TrainingArguments(
        "out", use_cpu=True, ddp_backend="gloo", report_to=[], learning_rate=0.01, optim="sgd",
        gradient_accumulation_steps=2, max_steps=4, eval_strategy="steps", eval_steps=2,
        save_steps=2, load_best_model_at_end=True,
    )
    trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:8])
    trainer.train()
    trainer.save_model(sys.argv[1])
"""

LIGHTNING = """
    import sys, lightning, torch
    from torch import nn

    class Regressor(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))

        def training_step(self, batch):
            return (self.layers(batch) - batch).square().mean()

        def validation_step(self, batch):
            self.log("error", self.training_step(batch), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    lightning.seed_everything(0)
    loader = torch.utils.data.DataLoader(torch.randn(32, 8), batch_size=4)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, logger=False,
        accumulate_grad_batches=2, gradient_clip_val=0.1,
    )
    trainer.fit(Regressor(), loader, loader)
    trainer.save_checkpoint(sys.argv[1])
"""

SPAWNING = """
    import time, torch
    from torch import nn

    def main(rank):
        torch.distributed.init_process_group("gloo", "file://{store}", rank=rank, world_size=2)
        for width in (4, 6):
            network = nn.Sequential(nn.LSTM(width, width))
            model = nn.parallel.DistributedDataParallel(network)
            optimizer = torch.optim.Adam(model.parameters())
            model(torch.ones(3, width))[0].sum().backward()
            optimizer.step()
        torch.distributed.destroy_process_group()
        if rank == 0:
            time.sleep(2)
            with torch.no_grad():
                torch.save([network(torch.ones(3, 6))[0], network.state_dict()], "last.pt")

    if __name__ == "__main__":
        torch.multiprocessing.spawn(main, nprocs=2)
"""


@pytest.mark.slow
def test_a_spawned_rank_that_has_returned_still_serves_its_second_model(jobs):
    script = jobs.script(SPAWNING.format(store=jobs.project / "store"))
    options = {"ranks": None, "cold": True, "allow_write": [jobs.project]}
    failure = jobs.launch(script, config={"sharding": "zero3"}, **options).failure
    assert failure is None, failure.as_error()
    output, weights = torch.load("last.pt")
    plain = torch.nn.Sequential(torch.nn.LSTM(6, 6))
    plain.load_state_dict(weights)
    torch.testing.assert_close(plain(torch.ones(3, 6))[0], output)


@pytest.mark.slow
@pytest.mark.usefixtures("trainer_jobs")
def test_trainer(jobs):
    from safetensors.torch import load_file

    script = jobs.script(TRAINER)
    jobs.train(script, "plain")
    jobs.train(script, "sharded", config={"sharding": "zero3"})
    plain, sharded = (load_file(f"{name}/model.safetensors") for name in ("plain", "sharded"))
    torch.testing.assert_close(sharded, plain)


@pytest.mark.slow
def test_lightning(jobs):
    pytest.importorskip("lightning")

    def saved(**config):
        jobs.train(jobs.script(LIGHTNING), "last.ckpt", config=config)
        loaded = torch.load("last.ckpt")
        return loaded["state_dict"], loaded["optimizer_states"][0]["state"]

    torch.testing.assert_close(saved(sharding="zero3"), saved())
