"""A tiny Llama under Trainer, on lines of uneven length. It takes Trainer's own flags."""

import json
import random
import time

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

IGNORED = -100


class Lines(torch.utils.data.Dataset):
    def __init__(self, count):
        draw = random.Random(0)
        self.lines = [torch.randint(1, 64, (draw.choice([4, 6, 9, 40]),)) for _ in range(count)]

    def __len__(self):
        return len(self.lines)

    def __getitem__(self, index):
        time.sleep(own.load_ms / 1e3)
        return {"input_ids": self.lines[index]}


def collate(samples):
    words = pad_sequence([sample["input_ids"] for sample in samples], batch_first=True)
    labels = words.masked_fill(words == 0, IGNORED)
    return {"input_ids": words, "attention_mask": words > 0, "labels": labels}


def note_batch(module, args, kwargs):
    if torch.is_grad_enabled():
        batches.append([row[row > 0].tolist() for row in kwargs["input_ids"]])


parser = transformers.HfArgumentParser(transformers.TrainingArguments)
parser.add_argument("--load_ms", type=float, default=0)
parser.set_defaults(use_cpu=True, ddp_backend="gloo", report_to="none", save_strategy="no")
parser.set_defaults(per_device_train_batch_size=4, gradient_accumulation_steps=2, optim="sgd")
parser.set_defaults(learning_rate=0.5, logging_steps=2, disable_tqdm=True)
arguments, own = parser.parse_args_into_dataclasses()
transformers.set_seed(0)
shape = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, **shape)
model, batches = transformers.LlamaForCausalLM(config), []
model.register_forward_pre_hook(note_batch, with_kwargs=True)
transformers.Trainer(model, arguments, collate, Lines(90), Lines(8)).train()
weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
print("REPORT", json.dumps({"weights": weights, "samples": batches}))
