"""What the declaration and the patch both need."""

KEY = "sharding"

# Optimizers that update each element by itself, and those that need all of a parameter.
ELEMENTWISE = (
    *("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD"),
    *("NAdam", "RAdam", "RMSprop", "Rprop", "SGD"),
)
PER_PARAMETER = ("Adafactor", "Muon", "SparseAdam")
ONE_RANK = "a single rank has no other to share its state with"
OWN_SHARDING = "the script shards its model itself"
OWN_HOOK = "the script's communication hook needs DDP's all-reduce. zero1 keeps that"
COMPILED = "torch.compile cannot follow a hidden tensor that is split between ranks"
