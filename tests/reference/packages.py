"""Packages that only these checks need."""

import importlib
import os
import subprocess
import sys
from pathlib import Path


def folder_for(name):
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / f"trainkit-{sys.implementation.cache_tag}" / name


def install(folder, *arguments):
    subprocess.run([sys.executable, "-m", "pip", "install", "-qq", "--target", folder, *arguments], check=True)
    importlib.invalidate_caches()


def require(module, package):
    """Imports the module. If it is missing, pip first installs the package into the user's cache folder."""
    folder = folder_for(package)
    sys.path.append(str(folder))
    try:
        return importlib.import_module(module)
    except ImportError:
        install(folder, package)
        return importlib.import_module(module)


def package_files(package, version):
    """The folder of a package whose files are only read. It is installed without the packages that it would import."""
    folder = folder_for(f"{package}-{version}")
    if not (folder / "ready").exists():
        install(folder, "--upgrade", "--no-deps", f"{package}=={version}")
        (folder / "ready").touch()
    return folder / package


def prefer_transformers_4():
    """Makes later imports find transformers 4.57, beside the PyTorch and NumPy that are installed."""
    folder = folder_for("transformers-4.57")
    if not (folder / "ready").exists():
        # These are the packages that version 5 does not need, or needs in versions that 4.57 refuses.
        install(folder, "--upgrade", "--no-deps", "transformers==4.57.6", "tokenizers==0.22.1", "huggingface_hub<1")
        install(folder, "--upgrade", "requests")
        (folder / "ready").touch()
    sys.path.insert(0, str(folder))


def require_peft():
    """Imports PEFT. It is installed without the packages that it depends on, or pip would fetch another PyTorch."""
    folder = folder_for("peft-0.22.0")
    if not (folder / "ready").exists():
        install(folder, "--upgrade", "--no-deps", "peft==0.22.0", "accelerate", "psutil")
        (folder / "ready").touch()
    sys.path.insert(0, str(folder))
    return importlib.import_module("peft")


def require_trl():
    """Imports TRL, after `datasets` and PEFT."""
    # dill, which hashes its tables, tries to pickle the content of any module that is not in a folder of this name.
    folder = folder_for("datasets-5.2.0") / "site-packages"
    if not (folder / "ready").exists():
        install(folder, "--upgrade", "datasets==5.2.0")
        (folder / "ready").touch()
    sys.path.append(str(folder))
    require_peft()
    sys.path.insert(0, str(package_files("trl", "1.21.0").parent))
    return importlib.import_module("trl")
