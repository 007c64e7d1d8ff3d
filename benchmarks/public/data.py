"""Small synthetic data. Each function fills the folder that it is given, always alike."""

import io
import json
import pickle
import random
import string
import struct
import tarfile

import numpy as np
from PIL import Image

WORDS = [f"w{number}" for number in range(1022)]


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


def _photo(rng):
    """A smooth JPEG file's bytes, of the size of a typical ImageNet photo."""
    coarse = Image.fromarray(rng.integers(256, size=(24, 32, 3), dtype=np.uint8))
    content = io.BytesIO()
    coarse.resize((500, 375), Image.Resampling.BILINEAR).save(content, "JPEG")
    return content.getvalue()


def image_folders(folder, count, copies=1):
    rng = np.random.default_rng(0)
    for split, images in (("train", count), ("val", 20)):
        for number in range(images):
            path = folder / split / f"class{number % 10}" / f"{number}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(_photo(rng))
            for copy in range(1, copies):
                path.with_stem(f"{number}-{copy}").hardlink_to(path)


def captioned_shards(folder):
    """Eight webdataset shards, and the config of a tiny CLIP."""
    rng = np.random.default_rng(0)
    for shard in range(8):
        with tarfile.open(folder / f"{shard}.tar", "w") as archive:
            for number in range(80):
                caption = " ".join(rng.choice(WORDS, 4)).encode()
                for suffix, content in (("jpg", _photo(rng)), ("txt", caption)):
                    member = tarfile.TarInfo(f"{shard}-{number}.{suffix}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    vision = {"image_size": 64, "patch_size": 16, "layers": 2, "width": 64}
    text = {"context_length": 16, "vocab_size": 49408, "layers": 2, "width": 16, "heads": 2}
    config = {"model_cfg": {"embed_dim": 32, "vision_cfg": vision, "text_cfg": text}}
    (folder / "model").mkdir()
    (folder / "model/open_clip_config.json").write_text(json.dumps(config))


def _save_model(folder, model_class, config_class, width=64):
    """A small transformer with its tokenizer. The classes are given by their names."""
    import tokenizers
    import transformers

    vocabulary = {word: number for number, word in enumerate(["<pad>", "<eos>", *WORDS])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>"
    )
    tokenizer.save_pretrained(folder)
    config = getattr(transformers, config_class)(
        vocab_size=len(vocabulary),
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=max(width // 64, 2),
        num_attention_heads=4,
        # Merged micro-batches draw other masks, and the weights could then not be compared.
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=1,
    )
    transformers.set_seed(0)
    getattr(transformers, model_class)(config).save_pretrained(folder)


def _save_texts(folder, column, held_out):
    """Labelled texts of uneven length, in the split `train` and a held-out one."""
    rng = random.Random(0)
    folder.mkdir()
    for split, count in (("train", 1600), (held_out, 16)):
        lengths = [min(128, 8 + int(rng.expovariate(1 / 40))) for _ in range(count)]
        rows = [{column: " ".join(rng.choices(WORDS, k=n)), "label": n % 2} for n in lengths]
        (folder / f"{split}.json").write_text("\n".join(map(json.dumps, rows)))


def language_model(folder, width=64):
    _save_model(folder / "model", "LlamaForCausalLM", "LlamaConfig", width)
    _save_texts(folder / "texts", "text", held_out="test")


def text_classifier(folder):
    _save_model(folder / "model", "BertForSequenceClassification", "BertConfig")
    _save_texts(folder / "texts", "sentence", held_out="validation")
