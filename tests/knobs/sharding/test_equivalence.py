import pytest
import torch

slow = pytest.mark.slow


def assert_same(found, expected, tolerance=1e-5):
    assert list(found["model"]) == list(expected["model"])
    assert found["optimizer"]["param_groups"] == expected["optimizer"]["param_groups"]
    for part in (lambda c: c["model"], lambda c: c["optimizer"]["state"], lambda c: c["seen"]):
        torch.testing.assert_close(
            part(found), part(expected), atol=tolerance, rtol=tolerance, check_device=False
        )


def test_trains_evaluates_and_saves_as_ddp_does(train):
    words = ("--habits", "average,batch_norm,clamp")
    plain = train(*words)
    assert_same(train(*words, sharding="zero1"), plain, tolerance=0)
    assert_same(train(*words, sharding="zero3"), plain)
