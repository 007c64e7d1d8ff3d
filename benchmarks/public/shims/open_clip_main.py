"""Runs OpenCLIP's training on several CPU ranks: DDP refuses the `device_ids` that it passes."""

import sys

from open_clip.task import TrainingTask
from open_clip_train.main import main

prepare = TrainingTask.prepare_distributed
TrainingTask.prepare_distributed = lambda task, device_ids, **rest: prepare(task, **rest)

if __name__ == "__main__":
    main(sys.argv[1:])
