"""Which ranks share one copy of the model."""

import os
import socket
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ..errors import decline


def mesh_over(group: Any, device: torch.device, hybrid: bool) -> DeviceMesh:
    """The last dimension shards. With `hybrid`, a first one replicates."""
    if not hybrid:
        return DeviceMesh.from_group(group, device.type)
    if group.size() != dist.get_world_size():
        decline("hybrid needs a model that DDP replicates over all ranks")
    nodes: list[Any] = [None] * group.size()
    dist.all_gather_object(nodes, (socket.gethostname(), os.environ.get("GROUP_RANK")), group)
    return init_device_mesh(device.type, hybrid_shape(nodes), mesh_dim_names=("replicate", "shard"))


def hybrid_shape(nodes: list[Any]) -> tuple[int, int]:
    """A replica on each node, given each rank's node. A single node gets as few as it can."""
    ranks, replicas = len(nodes), len(set(nodes))
    if replicas == 1:
        replicas = next((count for count in range(2, ranks) if ranks % count == 0), ranks)
    shards = ranks // replicas
    if shards == 1:
        decline(
            f"hybrid needs at least two replicas of at least two ranks each, not {ranks} of one"
        )
    if ranks % replicas or any(node != nodes[at - at % shards] for at, node in enumerate(nodes)):
        decline("hybrid needs the same number of consecutive ranks on every node")
    return replicas, shards
