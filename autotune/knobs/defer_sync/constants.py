"""What the declaration and the patch both need."""

KEY = "defer_gradient_sync"

OWN_HOOK = "the script's communication hook may depend on being called for every micro-batch"
