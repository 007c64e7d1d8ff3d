"""NCCL, gloo and thread variables."""
