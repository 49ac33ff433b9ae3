"""Importing this refuses a torch or transformers that is too old, before another import fails obscurely.

Each rank has to check for itself, since the controller cannot see into a container.
"""

import importlib
import sys

from hpsearch.core.libraries import OLDEST, why_too_old

for _library in OLDEST:
    if _lack := why_too_old(_library, importlib.import_module(_library).__version__):
        raise ImportError(f"{_lack} for {sys.executable}")
