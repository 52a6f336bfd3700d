"""The measuring process: it reads an order from a folder, and writes a line of JSON there for each call."""

import importlib
import importlib.util
import json
import os
import sys
import traceback
from pathlib import Path

from benchmarks.plan import Settings

ORDER, OUTCOMES = "order.json", "outcomes.jsonl"


def measure(folder: Path) -> None:
    order = json.loads((folder / ORDER).read_text())
    missing = [name for name in order["needs"] if importlib.util.find_spec(name) is None]
    with (folder / OUTCOMES).open("a") as outcomes:
        for function, args in order["calls"]:
            if missing:
                outcome = {"skipped": f"{', '.join(missing)} isn't installed"}
            else:
                try:
                    time_it = getattr(importlib.import_module(order["module"]), function)
                    rate = time_it(Settings(**order["settings"]), *args)
                    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in order["needs"]}
                    outcome = {"rate": rate, "versions": versions}
                except Exception as error:
                    traceback.print_exc()
                    outcome = {"failed": f"{type(error).__name__}: {error}"}
            print(json.dumps(outcome), file=outcomes, flush=True)


if __name__ == "__main__":
    measure(Path(sys.argv[1]))
    os._exit(0)  # Some peers hang or crash as Python exits. The runner ends whatever is left.
