"""Every case, by name. Each module in this folder lists its own as ``CASES``."""

import importlib
import pkgutil

CASES = {
    case.name: case
    for module in pkgutil.iter_modules(__path__)
    for case in importlib.import_module(f"{__name__}.{module.name}").CASES
}
