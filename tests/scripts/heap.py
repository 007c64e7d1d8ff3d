"""Its process grows by 4 MiB a step in C's heap. The argument says what becomes of that memory."""

import ctypes
import sys
import time

import torch

MODE, CHUNKS = sys.argv[1], 64
libc = ctypes.CDLL(None)
libc.malloc.restype = libc.realloc.restype = ctypes.c_void_p
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
losses = []
for step in range(200):
    loss = model(torch.ones(4, 8)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.detach() if MODE == "freed, beside kept tensors" else loss.item())
    # No hole of an earlier step is large enough.
    size = (64 << 10) + 64 * step
    chunks = [ctypes.c_void_p(libc.malloc(size)) for _ in range(CHUNKS)]
    for chunk in chunks:
        ctypes.memset(chunk, 1, size)
    for chunk in chunks if MODE != "lost" else ():
        libc.realloc(chunk, 8)
    time.sleep(0.005)
