"""Writes and reads back, in each folder given, with libraries that open their files natively."""

import os
import sys

import datasets
import h5py
import lmdb

if sys.argv[1:] == ["prepare"]:
    datasets.Dataset.from_dict({"x": [1, 2]}).save_to_disk("corpus")
    with lmdb.open("rows.lmdb") as rows, rows.begin(write=True) as transaction:
        transaction.put(b"key", b"old")
    os.mkdir("existing")
    with h5py.File("existing/arrays.h5", "w") as file:
        file["old"] = [1]
    for name in ("tokenizer.json", "model.safetensors", "table.parquet", "image.png", "model.onnx"):
        with open(f"existing/{name}", "w") as file:
            file.write("old")
    sys.exit()

import cv2
import numpy
import onnx
import pyarrow.parquet
import sentencepiece
import tokenizers
import torch
from safetensors.torch import load_file, save_file

with lmdb.open("rows.lmdb", readonly=True) as rows, rows.begin() as transaction:
    assert transaction.get(b"key") == b"old"
mapped = datasets.load_from_disk("corpus").map(lambda row: {"y": row["x"] * 2}, num_proc=2)

for folder in sys.argv[1:]:
    os.makedirs(folder, exist_ok=True)

    model = tokenizers.models.WordLevel({"a": 0, "?": 1}, unk_token="?")
    tokenizers.Tokenizer(model).save(f"{folder}/tokenizer.json")
    assert tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json").encode("b").ids == [1]

    with open(f"{folder}/text", "w") as file:
        file.write("a few words to learn from\n" * 20)
    sentencepiece.SentencePieceTrainer.train(
        input=f"{folder}/text", model_prefix=f"{folder}/pieces", model_type="char", minloglevel=2
    )
    pieces = sentencepiece.SentencePieceProcessor(model_file=f"{folder}/pieces.model")
    assert pieces.decode(pieces.encode("few words")) == "few words"

    save_file({"w": torch.ones(3)}, f"{folder}/model.safetensors")
    assert load_file(f"{folder}/model.safetensors")["w"].sum() == 3

    pyarrow.parquet.write_table(pyarrow.table({"x": [5]}), f"{folder}/table.parquet")
    assert pyarrow.parquet.read_table(f"{folder}/table.parquet").to_pydict() == {"x": [5]}

    mapped.save_to_disk(f"{folder}/mapped")
    assert list(datasets.load_from_disk(f"{folder}/mapped")["y"]) == [2, 4]

    with h5py.File(f"{folder}/arrays.h5", "a") as file:
        file["new"] = [2]
    with h5py.File(f"{folder}/arrays.h5") as file:
        assert file["new"][0] == 2
        assert ("old" in file) == (folder == "existing")

    with lmdb.open(f"{folder}/new.lmdb") as rows, rows.begin(write=True) as transaction:
        transaction.put(b"key", b"new")
    with lmdb.open(f"{folder}/new.lmdb", readonly=True) as rows, rows.begin() as transaction:
        assert transaction.get(b"key") == b"new"

    assert cv2.imwrite(f"{folder}/image.png", numpy.full((2, 2), 7, numpy.uint8))
    assert cv2.imread(f"{folder}/image.png").max() == 7

    torch.onnx.export(torch.nn.Linear(32, 32).eval(), (torch.ones(1, 32),), f"{folder}/model.onnx")
    onnx.checker.check_model(f"{folder}/model.onnx")
    assert onnx.load(f"{folder}/model.onnx").graph.initializer
