"""Adam's update in one kernel for all parameters."""
