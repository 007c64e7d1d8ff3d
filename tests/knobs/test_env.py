import json

import pytest
from msgspec.structs import replace

from autotune.config import check_config
from autotune.errors import UsageError
from autotune.knobs import KNOBS
from autotune.reports.summary import Network
from support.jobs import cli
from support.knobs import declined, reports, toy_script
from support.records import job, summary_of

STEP = """
    model = DDP(toy.Network())
    toy.loss_of(model, next(iter(toy.loader_of(toy.Points())))).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
"""


@pytest.mark.parametrize(
    "variables",
    [
        {"NCCL_ALGO": "ring,collnetdirect;allreduce:^Tree", "NCCL_PROTO": "^LL128"},
        {"NCCL_SOCKET_NTHREADS": 4, "NCCL_NSOCKS_PERTHREAD": "16", "NCCL_IB_DISABLE": True},
        {"NCCL_SOCKET_IFNAME": "^=docker0,lo", "NCCL_IB_HCA": "=mlx5_0:1", "OMP_PROC_BIND": False},
    ],
)
def test_documented_values_are_taken(variables):
    assert check_config({"env": variables}) == {"env": variables}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"env": {"NCCL_ALGORITHM": "Ring"}}, "did you mean `NCCL_ALGO`"),
        ({"env": {"omp_num_threads": 2}}, "did you mean `OMP_NUM_THREADS`"),
        ({"env": {"LD_PRELOAD": "x.so"}}, "set it in your shell"),
        ({"env": {"NCCL_ALGO": "Rings"}}, "a list out of Ring, Tree"),
        ({"env": {"NCCL_SOCKET_NTHREADS": 17}}, "1 to 16"),
        *(({"env": {"OMP_NUM_THREADS": v}}, "whole number") for v in (0, 1.5, True, None, "2\n")),
        ({"env": {"NCCL_SOCKET_NTHREADS": 16, "NCCL_NSOCKS_PERTHREAD": 8}}, "cannot exceed 64"),
        ({"env": {"NCCL_MIN_CTAS": 8, "NCCL_MAX_CTAS": 4}}, "is above"),
        ({"env": {"OMP_NUM_THREADS": 2, "MKL_NUM_THREADS": 4}}, "differ"),
        ({"env": {"NCCL_PROTO": "Simple"}, "backend": "gloo"}, "nothing reads NCCL_PROTO"),
    ],
)
def test_anything_else_is_refused_with_its_cause(config, message):
    with pytest.raises(UsageError, match=message):
        check_config(config)


def test_a_forked_rank_gets_the_configs_values_over_the_scripts_own(jobs):
    script = toy_script(
        jobs,
        STEP,
        """
        import os
        first = torch.get_num_threads()
        torch.set_num_threads(1)
        in_worker = DataLoader([0], num_workers=1, collate_fn=lambda _: torch.get_num_threads())
        toy.report(threads=[first, torch.get_num_threads(), *in_worker], env=dict(os.environ))
        """,
    )
    # Gloo would fail on the script's own interface.
    own = "import os, torch\nos.environ['GLOO_SOCKET_IFNAME'] = 'absent0'\n"
    script.write_text(own + script.read_text())
    config = {"env": {"OMP_NUM_THREADS": 2, "GLOO_SOCKET_IFNAME": "lo"}}
    for log in jobs.train(script, config=config):
        seen = json.loads(log.partition("REPORT ")[2].splitlines()[0])
        assert seen["threads"] == [2, 2, 1]
        assert (seen["env"]["OMP_NUM_THREADS"], seen["env"]["GLOO_SOCKET_IFNAME"]) == ("2", "lo")
        assert "replaces the script's GLOO_SOCKET_IFNAME=absent0 with lo" in log
        assert "replaces the script's torch.set_num_threads(1) with 2" in log


def test_a_variable_that_is_read_on_import_gets_a_new_interpreter(jobs):
    script = jobs.script("import os, sys; print('torch' in sys.modules, os.environ['OMP_PLACES'])")
    logs = jobs.train(script, ranks=None, config={"env": {"OMP_PLACES": "cores"}})
    assert logs == ["False cores\n"]


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"env": {"NCCL_ALGO": "Ring"}}, "nothing reads NCCL_ALGO"),
        ({"env": {"GLOO_SOCKET_IFNAME": "absent0"}}, "has no interface absent0"),
        ({"env": {"NCCL_SOCKET_IFNAME": "=l"}}, "has no interface l,"),
        ({"backend": "nccl"}, "`backend`: NCCL"),
    ],
)
def test_what_cannot_take_effect_is_declined(jobs, config, reason):
    assert reason in declined(jobs, toy_script(jobs, STEP), config=config)


def test_apply_changes_threads_late_but_declines_what_has_been_read(jobs):
    script = toy_script(
        jobs,
        """
        import autotune, os
        from autotune.errors import Declined
        reasons = []
        for variables in ({"OMP_WAIT_POLICY": "PASSIVE"}, {"TORCH_GLOO_LAZY_INIT": 1}):
            try:
                autotune.apply({"env": variables})
            except Declined as error:
                reasons.append(error.reason)
        autotune.apply({"env": {"OMP_NUM_THREADS": 3}})
        """,
        STEP,
        "toy.report(reasons=reasons, threads=torch.get_num_threads())",
    )
    seen = reports(jobs, script)[0]
    assert seen["threads"] == 3
    assert "as torch is imported" in seen["reasons"][0]
    assert "the process group exists already" in seen["reasons"][1]


@pytest.mark.slow
def test_the_config_wins_over_the_one_thread_that_torchrun_gives(jobs):
    script = toy_script(jobs, STEP, "toy.report(threads=torch.get_num_threads())")
    (config := jobs.project / "config.yaml").write_text("env: {OMP_NUM_THREADS: 2}")
    printed = cli("run", "--config", config, "--nproc-per-node", 2, script).stdout
    assert printed.count('"threads": 2') == 2


def test_gloo_replaces_the_back_end_of_every_group(jobs, monkeypatch):
    monkeypatch.setenv("TOY_BACKEND", "nccl")
    report = """
        groups = None, dist.new_group(None, None, "nccl")
        toy.report(backends=[dist.get_backend(group) for group in groups])
    """
    seen = reports(jobs, toy_script(jobs, STEP, report), config={"backend": "gloo"})
    assert seen == [{"backends": ["gloo", "gloo"]}] * 2


def test_a_back_end_needs_a_process_group(jobs):
    script = jobs.script("import torch\ntorch.optim.SGD([torch.ones(1)], 0.1).step()")
    assert "without a process group" in declined(
        jobs, script, ranks=None, config={"backend": "gloo"}
    )


@pytest.mark.gpu
def test_nccl_replaces_gloo_and_leaves_it_the_cpu_tensors(jobs, monkeypatch):
    monkeypatch.setenv("TOY_DEVICE", "cuda:0")
    ending = "dist.all_reduce(torch.ones(1))\ntoy.report(backends=dist.get_backend_config())"
    config = {"backend": "nccl", "env": {"NCCL_PROTO": "Simple"}}
    seen = reports(jobs, toy_script(jobs, STEP, ending), ranks=1, config=config)
    assert seen == [{"backends": "cpu:gloo,cuda:nccl"}]


class TestCandidates:
    @staticmethod
    def offered(transfer_ms=160, cpus=2, threads=1, ranks=2, **network):
        on_gpu = {} if network.get("backend") == "nccl" else None
        summary = summary_of(job(transfer_ms=transfer_ms, ranks=ranks, host_ms=on_gpu))
        summary.environment = replace(summary.environment, cpus=cpus, threads=threads)
        summary.network = Network(**{"backend": "gloo", **network})
        values = KNOBS["env"].candidates(summary)
        assert all(check_config({"env": value}) for value in values)
        return values

    def test_none_where_nothing_can_matter_or_no_finding_points(self):
        assert self.offered(interfaces=["ib0", "eth0"]) == []
        assert self.offered(transfer_ms=2) == []
        assert self.offered(transfer_ms=2, backend="nccl", hosts=2, cpus=64) == []

    def test_threads_fit_the_cores(self):
        assert self.offered(transfer_ms=2, cpus=16) == [{"OMP_NUM_THREADS": n} for n in (8, 4)]
        assert self.offered(threads=2) == [{"OMP_NUM_THREADS": 1}]

    def test_sockets_matter_only_between_hosts_without_rdma(self):
        def names(**network):
            offered = self.offered(
                backend="nccl", ranks=4, cpus=4, interfaces=["a", "b"], **network
            )
            return {name for value in offered for name in value}

        anywhere = {"NCCL_ALGO", "NCCL_MIN_CTAS", "NCCL_PROTO"}
        sockets = {"NCCL_SOCKET_NTHREADS", "NCCL_NSOCKS_PERTHREAD", "NCCL_SOCKET_IFNAME"}
        assert names() == names(hosts=2, infiniband=True) == anywhere
        assert names(hosts=2) == anywhere | sockets
        own = {"NCCL_PROTO": "simple", "NCCL_SOCKET_IFNAME": "b"}
        assert names(hosts=2, variables=own) == (anywhere | sockets) - {*own}
        between = self.offered(hosts=2, interfaces=["ib0", "eth0"])
        assert between == [{"GLOO_SOCKET_IFNAME": name} for name in ("ib0", "eth0")]
