"""One rule per kind of finding."""
