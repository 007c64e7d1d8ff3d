"""The uses of torch's private API that only the probes have.

`tests/probes/test_model.py` fails when torch moves one of them.
"""

from torch.nn.parallel import DistributedDataParallel


def compile_seconds() -> float:
    """So far. With the backward graphs, which are compiled only as they first run."""
    from torch._dynamo.utils import calculate_time_spent

    return calculate_time_spent()["total_wall_time"]


def found_unused(model: DistributedDataParallel) -> bool:
    """Whether `find_unused_parameters` has been needed in any backward pass so far."""
    logged = model._get_ddp_logging_data()
    if logged.get("unused_parameter_size") or logged.get("can_set_static_graph") == 0:
        return True
    # DDP searches from the model's outputs. Its map also shows an output that the loss ignores.
    users = model.reducer._get_local_used_map()
    return bool((users < model.process_group.size()).any())
