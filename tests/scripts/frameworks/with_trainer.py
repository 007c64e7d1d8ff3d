"""A tiny GPT-2 under Hugging Face's Trainer: 4 samples a pass and 2 passes an update per rank."""

import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed


class Tokens(torch.utils.data.Dataset):
    def __init__(self, length):
        self.tokens = torch.randint(64, (length, 16))

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        time.sleep(0.005)
        return {"input_ids": self.tokens[index], "labels": self.tokens[index]}


if __name__ == "__main__":
    set_seed(0)
    config = GPT2Config(
        vocab_size=64,
        n_positions=16,
        n_embd=16,
        n_layer=2,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    arguments = TrainingArguments(
        output_dir="out",
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        max_steps=1000,
        eval_strategy="steps",
        eval_steps=5,
        save_steps=4,
        save_total_limit=1,
        report_to=[],
    )
    model = GPT2LMHeadModel(config)
    Trainer(model, arguments, train_dataset=Tokens(1024), eval_dataset=Tokens(8)).train()
