"""The model and compiler caches, which a job may really write."""

import getpass
import os
import re
from contextlib import suppress

from .layout import is_within

CACHE_VARIABLES = (
    "HF_HUB_CACHE",
    "HF_DATASETS_CACHE",
    "HF_MODULES_CACHE",
    "HF_XET_CACHE",
    "HUGGINGFACE_HUB_CACHE",
    "TRANSFORMERS_CACHE",
    "TIKTOKEN_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "PYTORCH_KERNEL_CACHE_PATH",
    "NUMBA_CACHE_DIR",
    "CUPY_CACHE_DIR",
    "MIOPEN_USER_DB_PATH",
    "MIOPEN_CUSTOM_CACHE_DIR",
)
# Never all of ~/.cache: some training scripts keep their checkpoints there.
OTHER_CACHES = ("clip", "whisper", "matplotlib", "flashinfer", "ccache")


def inductor_cache(user_temp: str) -> str:
    """Where torch.compile would cache, had the job no temporary folder of its own."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    default = os.path.join(user_temp, "torchinductor_" + re.sub(r'[\\/:*?"<>|]', "_", user))
    return os.environ.get("TORCHINDUCTOR_CACHE_DIR") or default


def cache_folders(user_temp: str) -> list[str]:
    """The caches, made if need be: the kernel can only allow writes to a folder that exists."""
    home, setting = os.path.expanduser("~"), os.environ.get
    base = setting("XDG_CACHE_HOME") or f"{home}/.cache"
    wanted = [
        inductor_cache(user_temp),
        setting("HF_HOME") or f"{base}/huggingface",
        setting("TORCH_HOME") or f"{base}/torch",
        setting("TORCH_EXTENSIONS_DIR") or f"{base}/torch_extensions",
        *filter(None, map(setting, CACHE_VARIABLES)),
    ]
    if os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/kfd"):
        wanted.append(f"{setting('TRITON_HOME') or home}/.triton")
    if os.path.exists("/dev/nvidiactl"):
        wanted.append(f"{home}/.nv")
    if os.path.exists("/dev/kfd"):
        wanted += [f"{base}/miopen", f"{home}/.config/miopen"]
    wanted = [os.path.realpath(os.path.expanduser(path)) for path in wanted]
    for path in wanted:
        with suppress(OSError):
            os.makedirs(path, exist_ok=True)
    found = wanted + [os.path.realpath(f"{base}/{name}") for name in OTHER_CACHES]
    # `TORCH_HOME=.` must not open the whole project to writes.
    guarded = (os.getcwd(), os.path.realpath(home), user_temp)
    return [
        path
        for path in dict.fromkeys(found)
        if os.path.isdir(path) and not any(is_within(folder, path) for folder in guarded)
    ]
