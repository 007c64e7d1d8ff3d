"""The remedies as plain classes and functions, for those who prefer to edit their script."""
