"""What several knobs share. A knob imports from here and from the runtime, never from another."""
