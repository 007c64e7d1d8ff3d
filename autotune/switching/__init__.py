"""Changes the config of a running job. Its weights are thrown away: only its speed counts."""
