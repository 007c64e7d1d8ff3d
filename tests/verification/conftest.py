import functools

import pytest

from autotune.launch.target import Target
from autotune.verification import Verifier
from support.changes import TAGGER


@pytest.fixture(scope="session")
def shared_verifiers(tmp_path_factory):
    @functools.cache
    def build(flags="", script=TAGGER, ranks=2, updates=5):
        target = Target.parse([str(script), *flags.split()], ranks)
        folder = tmp_path_factory.mktemp("verify")
        return Verifier(target, folder, updates=updates, timeout_s=240)

    return build


@pytest.fixture
def verifier(shared_verifiers, jobs):
    """One for each script and its flags, so that tests share the reference's runs."""

    def find(flags="", script=TAGGER, ranks=2, updates=5):
        return shared_verifiers(flags, script, ranks, updates)

    return find
