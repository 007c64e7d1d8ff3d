"""A scope takes out what came through it, and nothing else."""

from typing import get_args

import pytest

from autotune.probes.records import Phase
from autotune.probes.runtime.events import Call, Runtime


@pytest.fixture
def runtime():
    return Runtime(dict.fromkeys(get_args(Phase), lambda runtime: None))


def step(runtime):
    runtime.run(Call("optimizer", "step", runtime), list)


@pytest.mark.parametrize("leave", ["close", "unsubscribe"])
def test_a_scope_leaves_the_equal_subscriber_of_another(runtime, leave):
    heard = []
    scopes = runtime.scope(), runtime.scope()
    for scope in scopes:
        scope.subscribe(["optimizer"], heard.append)
    for scope in scopes:
        scope.close() if leave == "close" else scope.unsubscribe(heard.append)
        step(runtime)
        assert len(heard) == 1


def test_a_scope_leaves_the_equal_callback_and_the_error_handler_of_another(runtime):
    def failing(call):
        raise ValueError

    updates, errors = [], []
    first, second = runtime.scope(), runtime.scope()
    for scope in (first, second):
        scope.on_update(updates.append)
        scope.subscribe(["optimizer"], failing, on_error=errors.append)
    first.close()
    step(runtime)
    assert (len(updates), len(errors)) == (1, 1)


def test_a_scope_closes_those_inside_it(runtime):
    heard, outer = [], runtime.scope()
    outer.scope().subscribe(["optimizer"], heard.append)
    step(runtime)
    outer.close()
    step(runtime)
    assert len(heard) == 1
