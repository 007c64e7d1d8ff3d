"""The public scripts on one GPU, with their authors' precision and models of a usual size."""

from functools import partial

from . import data
from .jobs import JOBS, SavedModel

TRAINER_FLAGS = """
    --model_name_or_path {data}/model --output_dir out --report_to none --disable_tqdm True
    --per_device_train_batch_size 8 --gradient_accumulation_steps 4 --learning_rate 1e-4
    --max_steps 60 --eval_strategy steps --eval_steps 5 --save_strategy steps --save_steps 5
    --save_total_limit 2
"""
PHOTOS = partial(data.image_folders, count=500, copies=16)


def _on_gpu(name, command, **changes):
    return JOBS[name]._replace(command=command, **{"ranks": 1, "remark": None, **changes})


GPU_JOBS = {
    "nanogpt": _on_gpu(
        "nanogpt",
        """{checkout}/train.py {checkout}/config/train_shakespeare_char.py --dataset={data}
        --compile=False --gradient_accumulation_steps=4 --max_iters=200 --eval_iters=2""",
        remark="not compiled",
    ),
    "mingpt": _on_gpu(
        "mingpt", "{checkout}/projects/chargpt/chargpt.py --trainer.max_iters=400", ranks=None
    ),
    "mnist": _on_gpu(
        "mnist",
        "{checkout}/mnist/main.py --epochs 6 --log-interval 1 --save-model",
        ranks=None,
        remark=JOBS["mnist"].remark,
    ),
    "imagenet": _on_gpu(
        "imagenet",
        """{checkout}/imagenet/main.py {data} --arch resnet50 --batch-size 64 --lr 0.01 --epochs 1
        --print-freq 1 --dist-url tcp://127.0.0.1:29611 --multiprocessing-distributed
        --world-size 1 --rank 0""",
        make_data=PHOTOS,
        ranks=None,
        remark="starts its rank itself",
    ),
    "timm": _on_gpu(
        "timm",
        """{checkout}/train.py --data-dir {data} --model vit_small_patch16_224 --num-classes 10
        --batch-size 64 --epochs 1 --warmup-epochs 0 --opt adamw --lr 1e-4 --amp --model-ema
        --log-interval 1 --output out""",
        make_data=PHOTOS,
    ),
    "trl_sft": _on_gpu(
        "trl_sft",
        "{checkout}/trl/scripts/sft.py --dataset_name {data}/texts" + TRAINER_FLAGS,
        make_data=partial(data.language_model, width=512),
        saved_model=SavedModel("out", "transformers:AutoModelForCausalLM"),
    ),
    "lightning": _on_gpu(
        "lightning",
        """{checkout}/src/train.py seed=0 test=False trainer=gpu paths.data_dir={data}
        paths.log_dir=logs data.train_val_test_split=[6400,128,128] trainer.max_epochs=6
        +trainer.profiler=simple""",
        ranks=None,
    ),
    "open_clip": _on_gpu(
        "open_clip",
        """-m open_clip_train.main --model ViT-B-32 --dataset-type webdataset
        --train-data {data}/{{0..7}}.tar --dataset-resampled --train-num-samples 6400
        --batch-size 64 --epochs 1 --warmup 1 --save-frequency 0 --log-every-n-steps 1
        --log-metric-every-n-steps 1""",
    ),
}
