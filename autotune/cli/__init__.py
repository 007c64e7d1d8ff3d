"""The commands: each parses its options, calls one function and renders the result."""
