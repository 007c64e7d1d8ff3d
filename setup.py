"""Finds the packages, and builds the preloaded library. All else is in pyproject.toml."""

import sys
from glob import glob

from setuptools import Extension, find_namespace_packages, setup

SOURCES = "autotune/launch/scratch/native"

library = Extension(
    "autotune.launch.scratch.native.liboverlay",
    sources=sorted(glob(f"{SOURCES}/*.c")),
    depends=glob(f"{SOURCES}/*.h"),
    extra_compile_args=["-std=gnu11", "-Wall", "-Wextra", "-fvisibility=hidden", "-fno-lto"],
    extra_link_args=["-Wl,-Bsymbolic", "-Wl,-z,now"],
    libraries=["dl"],
    # It uses nothing of Python's. This gives it the same file name under every version.
    py_limited_api=True,
    # Without a compiler, the layer falls back on redirecting in Python.
    optional=True,
)

roots = {"autotune": "autotune", "probes": "autotune.probes", "reports": "autotune.reports"}
packages = [*roots.values()]
for folder, root in roots.items():
    found = find_namespace_packages(folder, exclude=["*__pycache__"])
    packages += [f"{root}.{name}" for name in found]

setup(packages=packages, ext_modules=[library] if sys.platform == "linux" else [])
