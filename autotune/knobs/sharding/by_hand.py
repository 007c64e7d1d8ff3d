"""Each kind of sharding in plain PyTorch, and in the words of the frameworks."""

_SHARD = "model = shard(network, blocks)  # from the by_hand file, in place of the DDP wrap"
EDITS = {
    "none": "pass  # the script's own DistributedDataParallel",
    "zero1": "optimizer = sharded(optimizer)  # from the by_hand file; save with its `whole_state`",
    **dict.fromkeys(("zero2", "zero3", "hybrid"), _SHARD),
    "tensor": "model = split(network, pairs)  # from the by_hand file, in place of the DDP wrap",
}

IN_FRAMEWORKS = {
    "transformers": {
        "zero2": 'TrainingArguments(fsdp="shard_grad_op auto_wrap")',
        "zero3": 'TrainingArguments(fsdp="full_shard auto_wrap")',
        "hybrid": 'TrainingArguments(fsdp="hybrid_shard auto_wrap")',
    },
    "lightning": {
        value: "Trainer(strategy=FSDPStrategy(auto_wrap_policy={Block}, "
        f'sharding_strategy="{name}"))'
        for value, name in (
            ("zero2", "SHARD_GRAD_OP"),
            ("zero3", "FULL_SHARD"),
            ("hybrid", "HYBRID_SHARD"),
        )
    },
    "accelerate": {
        value: "Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2, "
        f'auto_wrap_policy="transformer_based_wrap", reshard_after_forward={value == "zero3"}))'
        for value in ("zero2", "zero3")
    },
}

_ZERO1 = '''\
from torch.distributed.optim import ZeroRedundancyOptimizer


def sharded(optimizer):
    """`optimizer = sharded(optimizer)`, after the DDP wrap and before any scheduler is built."""
    return ZeroRedundancyOptimizer(optimizer.param_groups, type(optimizer))


def whole_state(model, optimizer):
    """Every rank must call this. Rank 0 gets the checkpoint, and the others None."""
    optimizer.consolidate_state_dict(to=0)
    if optimizer.global_rank == 0:
        return {"model": model.module.state_dict(), "optimizer": optimizer.state_dict()}
    return None
'''

_FSDP = '''\
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def shard(model, blocks{arguments}):
    """In place of the DDP wrap, and before the optimizer is built. No blocks may share a weight.

    From here on every rank must take part in each call of the model, also to evaluate.
    """
    for tensor in model.state_dict().values():
        dist.broadcast(tensor, src=0)
    device = next(model.parameters()).device.type
{mesh}
    for block in blocks:
        fully_shard(block, mesh=mesh, reshard_after_forward={reshard})
    return fully_shard(model, mesh=mesh, reshard_after_forward=False)
'''

_WHOLE_STATE = '''

def whole_state(model, optimizer):
    """Every rank must call this. Rank 0 gets the checkpoint, and the others None."""
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    weights, state = get_state_dict(model, optimizer, options=options)
    return {"model": weights, "optimizer": state} if dist.get_rank() == 0 else None
'''

_TENSOR = '''\
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel


def split(model, pairs):
    """In place of the DDP wrap, and before the optimizer is built. `pairs` are (up, down) layers.

    All ranks must take part in each call of the model, with batches of one shape. The ranks must
    divide the hidden width, and dropout between a pair draws other masks. Keep the split
    parameters in optimizer groups of their own, and take their norm apart when you clip.
    """
    ranks = dist.get_world_size()
    mesh = init_device_mesh(next(model.parameters()).device.type, (ranks,))
    for up, down in pairs:
        parallelize_module(up, mesh, ColwiseParallel(input_layouts=Shard(0)))
        parallelize_module(down, mesh, RowwiseParallel(output_layouts=Shard(0)))
    shards = {name: p for name, p in model.named_parameters() if isinstance(p, DTensor)}
    for parameter in shards.values():
        if parameter.requires_grad:
            parameter.register_hook(lambda total: total / ranks)  # DDP takes the mean.
    if all(name in shards or not p.requires_grad for name, p in model.named_parameters()):
        return model  # DDP would have nothing to do.
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, list(shards))
    return DistributedDataParallel(model)
'''

_ALL_RANKS = "    mesh = init_device_mesh(device, (dist.get_world_size(),))"
_REPLICAS = """\
    shape = (replicas, dist.get_world_size() // replicas)
    mesh = init_device_mesh(device, shape, mesh_dim_names=("replicate", "shard"))"""


def code(value: str) -> str | None:
    if value == "none":
        return None
    if value == "zero1":
        return _ZERO1
    if value == "tensor":
        return _TENSOR + _WHOLE_STATE
    if value == "hybrid":
        return _FSDP.format(arguments=", replicas=2", mesh=_REPLICAS, reshard=True) + _WHOLE_STATE
    return _FSDP.format(arguments="", mesh=_ALL_RANKS, reshard=value == "zero3") + _WHOLE_STATE
