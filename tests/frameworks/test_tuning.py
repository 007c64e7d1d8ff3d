"""Config keys on each way of writing a loop: they keep its training, or say why they cannot."""

import pytest

from autotune.launch.plan import log_path
from support.profiles import STYLES, states

pytestmark = pytest.mark.slow

# On two ranks, and with samples that draw nothing at random, none of these changes a single bit.
CONFIG = {"num_workers": 1, "gradient_as_bucket_view": True, "defer_gradient_sync": True}
NEED_DDP = {"gradient_as_bucket_view", "defer_gradient_sync"}
DECLINED = {
    "no_loader": {"num_workers"},
    "comm_hook": {"defer_gradient_sync"},
    **dict.fromkeys(("fsdp2", "fsdp1", "tensor_parallel"), NEED_DDP),
    **dict.fromkeys(("iterable", "peek", "read_ahead", "short_epochs", "evaluation"), ()),
    **dict.fromkeys(("ema", "two_optimizers", "closure", "no_sync", "amp", "zero"), ()),
    **dict.fromkeys(("profiler_early", "compiled"), ()),
}


@pytest.mark.parametrize("style", DECLINED)
def test_a_key_keeps_the_training_or_is_declined(jobs, style):
    words, config = (STYLES, style, "--updates", 7), dict(CONFIG)
    while failure := (outcome := jobs.launch(*words, config=config)).failure:
        assert failure.declined, failure.as_error()
        assert failure.declined.reason
        del config[failure.declined.key]
    assert CONFIG.keys() - config.keys() == set(DECLINED[style])
    assert states(log_path(outcome.folder, 0).read_text()) == states(jobs.train(*words)[0])
