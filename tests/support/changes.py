"""Changes to the scripts in `scripts/verification`, and what `verify` must say of each."""

from typing import NamedTuple

from support.jobs import SCRIPTS

TAGGER = SCRIPTS / "verification" / "tagger.py"
STYLES = SCRIPTS / "verification" / "styles.py"
MERGED = {"accumulation_steps": 1, "accumulation_args": ["batch", "accumulate"]}


class Wrong(NamedTuple):
    config: dict
    # The check that must fail first, and what the verdict must say.
    check: str
    says: str
    flags: str = ""
    updates: int = 5


def flag(**values):
    return {"script_args": values}


_TO_THE_END = "--steps 4 --save model.pt"

WRONG = {
    "unscaled accumulation loss, hidden by clipping": Wrong(
        flag(fault="unscaled"), "gradient", "at update 1 the gradient is 2 times"
    ),
    "duplicated samples": Wrong(flag(fault="duplicates"), "samples", "8 are duplicates"),
    "shifted schedule": Wrong(flag(fault="shifted-schedule"), "learning rate", "is 0.0098,"),
    "merged micro-batches, loss averaged over tokens": Wrong(
        MERGED, "gradient", "at update 1 the gradient is off by", "--average tokens"
    ),
    "larger global batch": Wrong(
        flag(batch=6), "global batch", "is 24, where the reference has 16"
    ),
    "gradients never synchronised": Wrong(flag(fault="no-sync"), "first weights", "other values"),
    "gradients never cleared": Wrong(flag(fault="stale-gradients"), "gradient", "at update 2"),
    "optimizer state lost": Wrong(flag(fault="lost-moments"), "weight change", "at update 2"),
    "one rank's weights drift": Wrong(flag(fault="rank-drift"), "ranks", "`head.bias`"),
    "stale weight in the checkpoint": Wrong(
        flag(fault="stale-checkpoint"), "checkpoints", "`model/head.weight` is not", _TO_THE_END
    ),
}

ALSO_WRONG = {
    "unscaled loss, clipped by hand": Wrong(
        flag(fault="unscaled"), "unclipped gradient", "2 times", "--clip by-hand"
    ),
    "unscaled loss under the script's bf16": Wrong(
        flag(fault="unscaled"), "gradient", "2 times", "--bf16"
    ),
    "merged micro-batches under the script's bf16": Wrong(
        MERGED, "gradient", "off by", "--average tokens --bf16"
    ),
    "merged micro-batches with BatchNorm": Wrong(
        flag(batch=8, accumulate=1), "gradient", "off by", "--batch-norm"
    ),
    "one tiny gradient doubled": Wrong(flag(fault="small-tensor"), "gradient", "`offset`"),
    "weight decay lost": Wrong(flag(fault="no-decay"), "learning rate", "weight_decay is 0,"),
    "one weight never trained": Wrong(
        flag(fault="untrained-head.bias"), "weight change", "at update 1"
    ),
    "loss not finite": Wrong(flag(fault="nan"), "loss", "at update 3 the loss is not finite"),
    "shuffle frozen": Wrong(
        flag(fault="frozen-shuffle"), "samples", "at update 16", "--steps 20", 18
    ),
    "an update fewer": Wrong(flag(fault="short"), "updates", "ends after 3 updates", _TO_THE_END),
    "half a checkpoint": Wrong(
        flag(fault="half-checkpoint"), "checkpoints", "[2, 24]", _TO_THE_END
    ),
    "no checkpoint": Wrong(flag(fault="lost-checkpoint"), "checkpoints", "not save", _TO_THE_END),
    "half of the optimizer's state saved": Wrong(
        flag(fault="half-the-moments"), "saved state", "`moments/1/exp_avg`", _TO_THE_END
    ),
}

EXACT = {
    "deferred sync": {"defer_gradient_sync": True},
    "small buckets, as views": {"bucket_cap_mb": 0.001, "gradient_as_bucket_view": True},
    "loader workers": {"num_workers": 1, "persistent_workers": True},
    "merged micro-batches": MERGED,
    "batch split inside forward": {"accumulation_steps": 4},
}
