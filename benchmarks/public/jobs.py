"""The public scripts. To add one, add an entry to `JOBS`."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from . import clocks, data

SHIMS = Path(__file__).parent / "shims"


class SavedModel(NamedTuple):
    """Where a Trainer saves its model, and the class that loads it, as `package:name`."""

    folder: str
    auto_class: str


class Job(NamedTuple):
    """A script and its flags. Paths may hold `{checkout}`, `{data}` and `{shims}`."""

    # The checkout is the folder with the repository's name.
    repository: str
    commit: str
    command: str
    make_data: Callable[[Path], None]
    # None if the script prints nothing while it trains. The whole command is then timed.
    clock: Callable[[list[clocks.Line]], float | None] | None
    # Flags with which it outlasts any search, as a real job does.
    endless: str = ""
    # None if it is started without torchrun.
    ranks: int | None = None
    # What the script expects in its working folder, by the name that it expects.
    links: Mapping[str, str] = {}
    python_path: str | None = None
    # What differs from the way its authors run it. The table prints this.
    remark: str | None = None
    # The measured steps of such a job must also hold evaluations and saves.
    saved_model: SavedModel | None = None

    @property
    def folder(self):
        return self.repository.partition("/")[2]


EXAMPLES = "pytorch/examples", "77f55b912142e11fcfdf5b530231fb9c52f181e8"

TRAINER_FLAGS = """
    --model_name_or_path {data}/model --output_dir out --use_cpu --ddp_backend gloo --bf16 False
    --report_to none --disable_tqdm True --per_device_train_batch_size 4
    --gradient_accumulation_steps 2 --learning_rate 1e-3 --max_steps 60
    --eval_strategy steps --eval_steps 5 --save_strategy steps --save_steps 5 --save_total_limit 2
"""

JOBS = {
    "nanogpt": Job(
        "karpathy/nanoGPT",
        "3adf61e154c3fe3fca428ad6bc3818b27a3b8291",
        """{checkout}/train.py {shims}/nanogpt.py --backend=gloo --dtype=float32 --compile=False
        --dataset={data} --n_layer=2 --n_head=4 --n_embd=64 --block_size=32 --batch_size=2
        --gradient_accumulation_steps=16 --max_iters=150 --eval_interval=50 --eval_iters=2""",
        data.token_files,
        clocks.printed_steps(r"^iter \d+: .* time ([\d.]+)ms"),
        endless="--max_iters=100000",
        ranks=2,
        links={"configurator.py": "{checkout}/configurator.py"},
        remark="CPU shim",
    ),
    "mingpt": Job(
        "karpathy/minGPT",
        "37baab71b9abea1b76ab957409a1cc2fbfba8a26",
        """{checkout}/projects/chargpt/chargpt.py --model.model_type=gpt-nano --data.block_size=32
        --trainer.batch_size=8 --trainer.max_iters=120""",
        data.characters,
        clocks.printed_steps(r"^iter_dt ([\d.]+)ms"),
        endless="--trainer.max_iters=100000",
        links={"input.txt": "{data}/input.txt"},
        python_path="{checkout}",
    ),
    "mnist": Job(
        *EXAMPLES,
        "{checkout}/mnist/main.py --epochs 2 --log-interval 1 --save-model",
        data.mnist_files,
        clocks.between_lines(r"^Train Epoch"),
        endless="--epochs 1000",
        remark="timed by its log lines",
    ),
    "imagenet": Job(
        *EXAMPLES,
        """{checkout}/imagenet/main.py {data} --arch shufflenet_v2_x0_5 --batch-size 4 --lr 0.01
        --epochs 2 --print-freq 1 --seed 0 --dist-url tcp://127.0.0.1:0""",
        partial(data.image_folders, count=240),
        clocks.printed_steps(r"^Epoch: .*?Time +([\d.]+)", unit_ms=1000),
        endless="--epochs 1000",
    ),
    # It leaves its layers uninitialised, so its weights are often NaN and no config can be proven.
    "fsdp2": Job(
        *EXAMPLES,
        "{shims}/fsdp2.py",
        data.nothing,
        None,
        ranks=2,
        python_path="{checkout}/distributed/FSDP2",
        remark="CPU shim; timed as a whole",
    ),
    "timm": Job(
        "huggingface/pytorch-image-models",
        "aa4b5850c1543fa488abf260f18390eda46cf85d",
        """{shims}/timm_train.py --data-dir {data} --device cpu --model test_resnet --num-classes 10
        --img-size 64 --batch-size 8 --epochs 2 --warmup-epochs 0 --model-ema --log-interval 1
        --output out""",
        partial(data.image_folders, count=960),
        clocks.printed_steps(r"Train: .*?Time: ([\d.]+)s", unit_ms=1000),
        endless="--epochs 1000",
        ranks=2,
        python_path="{checkout}",
        remark="CPU shim",
    ),
    "trainer": Job(
        "huggingface/peft",
        "5d602fdbff04c33c1c4de55cda9d4ae1d7cb7e40",
        """{checkout}/examples/frod_finetuning/frod_text_classification.py
        --dataset_name {data}/texts --task_name default"""
        + TRAINER_FLAGS,
        data.text_classifier,
        clocks.trainer_runtime,
        endless="--max_steps 100000",
        ranks=2,
        saved_model=SavedModel("out/checkpoint-60", "peft:AutoPeftModelForSequenceClassification"),
    ),
    "trl_sft": Job(
        "huggingface/trl",
        "f2cd57710ae345ea6428ae95363267fcf38a3dc8",
        """{checkout}/trl/scripts/sft.py --dataset_name {data}/texts --use_peft --lora_r 8
        --lora_dropout 0"""
        + TRAINER_FLAGS,
        data.language_model,
        clocks.trainer_runtime,
        endless="--max_steps 100000",
        ranks=2,
        saved_model=SavedModel("out", "transformers:AutoModelForCausalLM"),
    ),
    "lightning": Job(
        "ashleve/lightning-hydra-template",
        "bddbc24b82ab6ccfa6243e815a49dc5bfe8d4144",
        """{checkout}/src/train.py seed=0 test=False paths.data_dir={data} paths.log_dir=logs
        data.train_val_test_split=[6400,128,128] trainer.max_epochs=2 trainer.devices=2
        +trainer.strategy=ddp +trainer.profiler=simple""",
        data.mnist_files,
        clocks.printed_steps(r"run_training_epoch\s*\|\s*([\d.]+)", unit_ms=1000),
        endless="trainer.max_epochs=1000",
        remark="starts 2 ranks itself",
    ),
    "open_clip": Job(
        "mlfoundations/open_clip",
        "89fb801f1e6087880e951fc8354b8a2077b79c6d",
        """{shims}/open_clip_main.py --model local-dir:{data}/model --device cpu --precision fp32
        --dataset-type webdataset --train-data {data}/{{0..7}}.tar --train-num-samples 640
        --batch-size 8 --epochs 2 --workers 1 --warmup 1 --log-every-n-steps 1
        --log-metric-every-n-steps 1""",
        data.captioned_shards,
        clocks.printed_steps(r"Batch \(t\): ([\d.]+)", unit_ms=1000),
        endless="--epochs 1000",
        ranks=2,
        python_path="{checkout}/src",
        remark="CPU shim",
    ),
}
