"""Pure functions from records and traces to a step budget and findings."""
