"""The folder that goes on a job's PYTHONPATH. It holds sitecustomize and nothing else."""
