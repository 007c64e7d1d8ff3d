"""The settings that can be changed in an unmodified script."""
