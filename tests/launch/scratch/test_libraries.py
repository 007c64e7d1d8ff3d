import importlib.util
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

pytestmark = pytest.mark.usefixtures("mode")


def needs(library):
    missing = importlib.util.find_spec(library) is None
    return pytest.mark.skipif(missing, reason=f"{library} is not installed")


def test_a_process_that_imported_torch_first_is_covered(project):
    project.write({"model.pt": "old", "table.txt": "old", "all.tar": "old"})
    project.run(
        """
        import bz2, gc, glob, os, shutil, sys, tarfile, tempfile
        import numpy, torch
        from autotune.launch.scratch import enter
        tempfile.gettempdir()
        enter()
        patched = open
        enter()
        assert open is patched

        torch.save(torch.ones(3), "model.pt")
        shutil.copy("model.pt", "best.pt")
        assert torch.load("best.pt").sum() == torch.load("model.pt", mmap=True).sum() == 3
        numpy.savetxt("table.txt", [4])
        numpy.ones(2).tofile("raw")
        assert numpy.loadtxt("table.txt") == 4 and numpy.fromfile("raw").sum() == 2
        with tarfile.open("all.tar", "w:bz2") as archive:
            archive.add("best.pt")
        with tempfile.NamedTemporaryFile(dir="."):
            pass
        torch.jit.save(torch.jit.trace(torch.nn.ReLU(), torch.ones(1)), "traced.pt")
        assert torch.jit.load("traced.pt")(-torch.ones(1)) == 0
        assert sorted(glob.glob("*.pt")) == ["best.pt", "model.pt", "traced.pt"]
        """,
        hook=False,
    )
    assert len(project.report.redirected) == 6


@pytest.mark.slow
def test_ranks_meet_load_data_and_share_a_distributed_checkpoint(project):
    project.write({"checkpoint/.metadata": "old", "checkpoint/__0_0.distcp": "old"})
    project.run("""
        import json, os, torch
        import torch.distributed as dist
        import torch.distributed.checkpoint as dcp

        def work(rank):
            store = f"file://{os.getcwd()}/rendezvous"
            dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
            assert sum(torch.utils.data.DataLoader(range(4), num_workers=1)) == 6
            dcp.save({f"w{rank}": torch.full((2,), rank + 1.0)}, checkpoint_id="checkpoint")
            state = {f"w{1 - rank}": torch.zeros(2)}
            dcp.load(state, checkpoint_id="checkpoint")
            assert state[f"w{1 - rank}"][0] == 2 - rank
            with torch.profiler.profile() as profiler:
                dist.barrier()
            profiler.export_chrome_trace(f"trace{rank}.json")
            assert json.load(open(f"trace{rank}.json"))["traceEvents"]
            dist.destroy_process_group()

        if __name__ == "__main__":
            torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    """)


@pytest.mark.slow
@needs("safetensors")
def test_safetensors(project):
    project.write({"model.safetensors": "old"})
    project.run("""
        import torch
        from safetensors.torch import load_file, save_file
        save_file({"w": torch.ones(3)}, "model.safetensors")
        assert load_file("model.safetensors")["w"].sum() == 3
    """)


TRACKERS = {
    "wandb": """
        os.environ.update(WANDB_BASE_URL=server, WANDB_API_KEY="0" * 40)
        import wandb
        run = wandb.init(project="p", mode="online")
        run.log({"loss": 1})
        assert run.disabled
    """,
    "mlflow": """
        import mlflow
        mlflow.set_tracking_uri(server)
        mlflow.set_experiment("e")
        with mlflow.start_run() as run:
            mlflow.log_metric("loss", 1)
            mlflow.log_text("text", "note.txt")
        assert mlflow.MlflowClient(server).get_run(run.info.run_id).data.metrics == {"loss": 1}
    """,
    "comet_ml": """
        os.environ["COMET_URL_OVERRIDE"] = server
        import comet_ml
        for experiment in (comet_ml.Experiment(api_key="k"), comet_ml.start(api_key="k")):
            experiment.log_metric("loss", 1)
            assert experiment.disabled
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [pytest.param(name, marks=needs(name)) for name in TRACKERS])
def test_a_tracker_never_reaches_its_server(project, name):
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *details):
            requests.append(details)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        start = f"\n        import os\n        server = 'http://127.0.0.1:{server.server_port}'"
        project.run(start + TRACKERS[name])
        server.shutdown()
    assert requests == []
