import functools

import pytest

from autotune.launch.supervisor.launcher import Launcher
from autotune.launch.target import Target
from autotune.probes.fingerprint.format import Request
from autotune.verification import SearchVerifier, Verifier
from autotune.verification.runner import Runner
from autotune.verification.verifier import UPDATES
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


@pytest.fixture
def search_check(jobs):
    def verify(target, config):
        """Also the launches that it takes, beyond the one in which a search times its trials."""
        launcher = Launcher(target, (), lambda target: None)
        runner = Runner(launcher, jobs.new_folder(), 240, lambda title, progress: None)
        launches = []

        def launch(title, config, request):
            if (config, request) != ({}, Request(UPDATES, "fixed")):
                launches.append(title)
            return runner.run(title, config, request)

        return SearchVerifier(launch, {}).check(config), launches

    return verify
