"""Runs timm's `train.py` on several CPU ranks: DDP refuses the `device_ids` that it passes."""

import train
from timm.task import ClassificationTask

prepare = ClassificationTask.prepare_distributed
ClassificationTask.prepare_distributed = lambda task, device_ids, **rest: prepare(task, **rest)

if __name__ == "__main__":
    train.main()
