"""Small synthetic data. Each function fills the folder that it is given, always alike."""

import json
import pickle
import random
import string
import struct

import numpy as np
from PIL import Image

WORDS = [f"w{number}" for number in range(1022)]

# What `evaluate.load("accuracy")` finds in the working folder, in place of the hub's module.
ACCURACY = """\
import datasets
import evaluate


class Accuracy(evaluate.Metric):
    def _info(self):
        columns = dict.fromkeys(["predictions", "references"], datasets.Value("int32"))
        return evaluate.MetricInfo("", "", datasets.Features(columns))

    def _compute(self, predictions, references):
        return {"accuracy": sum(a == b for a, b in zip(predictions, references)) / len(references)}
"""


def nothing(folder):
    """For a script that makes up its own samples."""


def token_files(folder):
    vocabulary = 256
    rng = np.random.default_rng(0)
    for split in ("train", "val"):
        rng.integers(vocabulary, size=100_000, dtype=np.uint16).tofile(folder / f"{split}.bin")
    (folder / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": vocabulary}))


def characters(folder):
    alphabet = string.ascii_letters + " ,.!\n"
    (folder / "input.txt").write_text("".join(random.Random(0).choices(alphabet, k=100_000)))


def mnist_files(folder):
    """torchvision downloads nothing if these four files exist."""
    raw = folder / "MNIST/raw"
    raw.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for split, count in (("train", 6400), ("t10k", 256)):
        images = rng.integers(256, size=(count, 28, 28), dtype=np.uint8)
        labels = rng.integers(10, size=count, dtype=np.uint8)
        header = struct.pack(">4I", 0x803, *images.shape)
        (raw / f"{split}-images-idx3-ubyte").write_bytes(header + images.tobytes())
        header = struct.pack(">2I", 0x801, count)
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(header + labels.tobytes())


def image_folders(folder, count):
    """Smooth JPEG files in ten classes, of the size of a typical ImageNet photo."""
    rng = np.random.default_rng(0)
    for split, images in (("train", count), ("val", 20)):
        for number in range(images):
            path = folder / split / f"class{number % 10}" / f"{number}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            coarse = Image.fromarray(rng.integers(256, size=(24, 32, 3), dtype=np.uint8))
            coarse.resize((500, 375), Image.Resampling.BILINEAR).save(path)


def language_model(folder):
    """A tiny Llama with its tokenizer, and texts of uneven length."""
    import tokenizers
    import transformers

    vocabulary = {word: number for number, word in enumerate(["<pad>", "<eos>", *WORDS])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>"
    )
    tokenizer.save_pretrained(folder / "model")
    config = transformers.LlamaConfig(
        vocab_size=len(vocabulary),
        hidden_size=96,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=1,
    )
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")

    rng = random.Random(0)
    (folder / "texts").mkdir()
    for split, count in (("train", 2400), ("test", 16)):
        lengths = [min(128, 8 + int(rng.expovariate(1 / 40))) for _ in range(count)]
        rows = [json.dumps({"text": " ".join(rng.choices(WORDS, k=n))}) for n in lengths]
        (folder / "texts" / f"{split}.json").write_text("\n".join(rows))
    (folder / "accuracy.py").write_text(ACCURACY)
