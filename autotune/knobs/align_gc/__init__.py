"""Full garbage collections at the same update on all ranks, instead of on each in turn."""
