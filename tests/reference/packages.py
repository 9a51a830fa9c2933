"""Packages that only these checks need."""

import importlib
import os
import subprocess
import sys
from pathlib import Path


def require(module, package):
    """Imports the module. If it is missing, pip first installs the package into the user's cache folder."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / f"trainkit-{sys.implementation.cache_tag}" / package
    sys.path.append(str(folder))
    try:
        return importlib.import_module(module)
    except ImportError:
        subprocess.run([sys.executable, "-m", "pip", "install", "-qq", "--target", folder, package], check=True)
        importlib.invalidate_caches()
        return importlib.import_module(module)
