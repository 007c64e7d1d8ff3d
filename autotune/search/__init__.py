"""The Optuna study."""
