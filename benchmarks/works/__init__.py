"""The works. To add some, put a module here that lists them as `WORKS`, and their timing functions in `systems`."""

import importlib
import pkgutil

from benchmarks.plan import Work


def find_works() -> dict[str, Work]:
    modules = (importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__))
    return {work.name: work for module in modules for work in module.WORKS}
