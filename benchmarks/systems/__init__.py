"""The systems that are timed. Each has a module here, with the settings that favour it. The peers don't shuffle."""

from benchmarks.plan import Call, Entry, System

FEEDLINE = System("feedline", f"{__name__}.feedline_loader", ("feedline",))
TORCH = System("dataloader", f"{__name__}.torch_loader", ("torch",), slow_start=True)
GRAIN = System("grain", f"{__name__}.grain_loader", ("grain",))
RAY = System("ray", f"{__name__}.ray_data", ("ray", "pyarrow"), slow_start=True, opens_ports=True)
TFDATA = System("tfdata", f"{__name__}.tfdata_service", ("tensorflow",), slow_start=True, opens_ports=True)
TENSORPACK = System("tensorpack", f"{__name__}.tensorpack_zmq", ("tensorpack", "zmq"))
PROBE = System("probe", f"{__name__}.shared_memory_probe", ("numpy",))


def feedlines(work: str) -> tuple[Entry, ...]:
    return (
        Entry("Feedline, load", "feedline", Call(FEEDLINE, "load", (work,))),
        Entry("Feedline, subscribe", "feedline", Call(FEEDLINE, "subscribe", (work,))),
    )


def dataloaders(function: str, work: str) -> tuple[Entry, ...]:
    """DataLoader with each collate: torch's wins on large batches, NumPy's on small ones."""
    return (
        Entry("DataLoader, torch collate", "peer", Call(TORCH, function, (work, "torch"))),
        Entry("DataLoader, NumPy collate", "peer", Call(TORCH, function, (work, "numpy"))),
    )
