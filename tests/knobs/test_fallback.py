import pytest

from autotune.probes.schedule import Window
from support.knobs import declined, fallen_back, toy_script

CONFIG = {"align_gc": True}


def guarded(jobs, fires):
    return toy_script(
        jobs,
        f"""
        from autotune.knobs.common.fallback import fall_back

        model = DDP(toy.Network())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step, batch in enumerate(toy.loader_of(toy.Points())):
            try:
                if {fires}:
                    fall_back("align_gc", "a guard fired")
            except Exception:
                pass
            toy.loss_of(model, batch).backward()
            optimizer.step()
        toy.report(steps=step + 1)
        """,
    )


def test_a_late_guard_is_announced_once_and_training_goes_on(jobs):
    seen, said = fallen_back(jobs, guarded(jobs, "step >= 2"), config=CONFIG)

    assert seen == [{"steps": 6}] * 2
    assert "`align_gc` falls back to the script's own behaviour: a guard fired." in said


def test_before_the_first_update_the_key_is_declined(jobs):
    assert "a guard fired" in declined(jobs, guarded(jobs, "step == 0"), config=CONFIG)


def test_a_trial_is_declined_even_if_the_script_catches_the_error(jobs):
    script = guarded(jobs, "(rank, step) == (1, 2)")
    window = Window(warmup=1, steps=3, traced_steps=0)

    assert "a guard fired" in declined(jobs, script, config=CONFIG, window=window)


@pytest.mark.parametrize("ending", ["sys.exit(1)", "raise ValueError('no') from sys.exception()"])
def test_a_key_is_declined_where_the_script_catches_the_error_and_ends(jobs, ending):
    script = guarded(jobs, "step == 0")
    script.write_text(script.read_text().replace("pass", f"import sys; {ending}"))

    assert "a guard fired" in declined(jobs, script, config=CONFIG)
