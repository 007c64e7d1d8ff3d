"""Records what each update of a run consumed and computed, so that two runs can be compared."""
