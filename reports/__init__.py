"""The result documents and their renderers."""
