from autotune.verification.parts import stand_ins, without_lossy_keys


def test_stand_ins_go_from_the_mildest_change_to_the_strongest():
    config = {"precision": "bf16", "accumulation_steps": 16, "gradient_as_bucket_view": True}

    found = stand_ins(config)

    assert found[0] == {"gradient_as_bucket_view": True}
    assert found.index({"accumulation_steps": 16}) < found.index({"precision": "bf16"})
    assert config not in found


def test_a_key_that_saves_no_memory_is_in_no_stand_in():
    found = stand_ins({"bucket_cap_mb": 1, "accumulation_steps": 4})

    assert {"accumulation_steps": 4} in found
    assert not any("bucket_cap_mb" in each for each in found)


def test_only_lossy_values_are_left_out():
    exact = {"precision": "fp32", "num_workers": 2}

    assert without_lossy_keys({**exact, "gradient_compression": "bf16"}) == exact
