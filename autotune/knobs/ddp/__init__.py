"""The arguments of DistributedDataParallel: bucket size, bucket views and a static graph."""
