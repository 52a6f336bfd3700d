"""Time each file reader beside its usual loader, on a small input and a large one: python -m benchmarks.readers"""

import argparse
import io
import statistics
import struct
import sys
import tarfile
import tempfile
import wave
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.data import WORKERS
from benchmarks.plan import Call, Settings, System
from benchmarks.runner import run_process
from benchmarks.systems.reader_loaders import MEMORY_FILE, RECORD_BYTES, SOUND_FRAMES
from feedline.producer.formats.export_encoders import tfrecord

SHARDS = 8
PHOTO_BYTES = 110_000  # ImageNet's mean. They are handed over encoded, since decoding has its own benchmark.
MEGABYTE = 1_000_000

rng = np.random.default_rng(0)


def repeat_into_shards(folder: Path, suffix: str, run: bytes, size: int, ending: bytes = b"") -> None:
    for shard in range(SHARDS):
        with open(folder / f"{shard}{suffix}", "wb") as file:
            file.writelines([run] * max(1, round(size / SHARDS / len(run))) + [ending])


def photo() -> bytes:
    return rng.bytes(rng.integers(PHOTO_BYTES // 2, PHOTO_BYTES * 3 // 2))


def write_tfrecord_photos(folder: Path, size: int) -> None:
    run = b"".join(tfrecord({"image": photo(), "label": label}) for label in range(20))
    repeat_into_shards(folder, ".tfrecord", run, size)


def write_tfrecord_features(folder: Path, size: int) -> None:
    def row() -> dict[str, object]:
        return {"dense": rng.random(13, np.float32), "ids": rng.integers(10**6, size=26), "label": rng.integers(2)}

    repeat_into_shards(folder, ".tfrecord", b"".join(tfrecord(row()) for _ in range(2000)), size)


def write_records(folder: Path, size: int) -> None:
    repeat_into_shards(folder, ".bin", rng.bytes(100 * RECORD_BYTES), size)


def write_idx(folder: Path, size: int) -> None:
    run = rng.bytes(1000 * 28 * 28)
    with open(folder / "images-idx3-ubyte", "wb") as file:
        file.writelines([struct.pack(">4I", 0x803, size // len(run) * 1000, 28, 28)] + [run] * (size // len(run)))


def write_tars(folder: Path, size: int, members: Callable[[int], dict[str, bytes]]) -> None:
    for shard in range(SHARDS):
        with tarfile.open(folder / f"{shard}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
            number = 0
            while archive.offset < size / SHARDS:
                for extension, data in members(number).items():
                    member = tarfile.TarInfo(f"{number:08}.{extension}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
                number += 1


def write_webdataset_photos(folder: Path, size: int) -> None:
    photos = [photo() for _ in range(20)]
    write_tars(folder, size, lambda number: {"cls": b"%d" % (number % 1000), "jpg": photos[number % 20]})


def write_webdataset_arrays(folder: Path, size: int) -> None:
    np.save(array := io.BytesIO(), rng.random((32, 80), np.float32))
    write_tars(folder, size, lambda number: {"cls": b"%d" % (number % 1000), "npy": array.getvalue()})


def write_files(folder: Path, size: int) -> None:
    photos = [photo() for _ in range(20)]
    for number in range(size // PHOTO_BYTES):
        (folder / f"{number:06}.jpg").write_bytes(photos[number % 20])


def write_sounds(folder: Path, size: int) -> None:
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 16_000, 0, "NONE", ""))
        sound.writeframes(rng.bytes(2 * SOUND_FRAMES))
    for number in range(size // (2 * SOUND_FRAMES)):
        (folder / f"{number:06}.wav").write_bytes(file.getvalue())


class Case(NamedTuple):
    write: Callable[[Path, int], None]
    peer: str  # A function in reader_loaders.
    needs: tuple[str, ...]


CASES = {
    "tfrecord-photos": Case(write_tfrecord_photos, "tf_data", ("tensorflow",)),
    "tfrecord-features": Case(write_tfrecord_features, "tf_data", ("tensorflow",)),
    "records": Case(write_records, "tf_data", ("tensorflow",)),
    "records-shuffled": Case(write_records, "tf_data", ("tensorflow",)),
    "idx": Case(write_idx, "dataloader", ("torch",)),
    "webdataset-photos": Case(write_webdataset_photos, "webdataset", ("torch", "webdataset")),
    "webdataset-arrays": Case(write_webdataset_arrays, "webdataset", ("torch", "webdataset")),
    "files": Case(write_files, "dataloader", ("torch",)),
    "audio": Case(write_sounds, "dataloader", ("torch", "soundfile")),
}


def compare(name: str, megabytes: int, options: argparse.Namespace) -> str:
    case, module = CASES[name], "benchmarks.systems.reader_loaders"
    python = options.tensorflow_python if "tensorflow" in case.needs else sys.executable
    systems = [System("feedline", module), System(case.peer, module, case.needs, python=python)]
    rates: dict[str, list[float]] = {system.name: [] for system in systems}
    memory = {}
    with tempfile.TemporaryDirectory() as folder:
        case.write(Path(folder), megabytes * MEGABYTE)
        for system in systems * options.rounds:
            (outcome,) = run_process(
                [Call(system, system.name, (name, folder, options.workers))], Settings(options.seconds)
            )
            if outcome.rate is None:
                return f"| {name} | {megabytes:,} MB | {system.name}: {outcome.skipped or outcome.failed} |"
            rates[system.name].append(outcome.rate)
            memory[system.name] = float(Path(folder, MEMORY_FILE).read_text())
    ours, theirs = map(statistics.median, rates.values())
    return (
        f"| {name} | {megabytes:,} MB | {ours:,.0f} | {case.peer} | {theirs:,.0f} | {ours / theirs:.1f} "
        f"| {memory['feedline']:.0f} | {memory[case.peer]:.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--megabytes", nargs="+", type=int, default=[20, 1000], help="the inputs' sizes")
    parser.add_argument("--seconds", type=float, default=2.0, help="how long each is timed, after a warm-up")
    parser.add_argument("--workers", type=int, default=WORKERS, help="0 for plain iteration")
    parser.add_argument("--rounds", type=int, default=1, help="the median of so many is shown")
    parser.add_argument("--tensorflow-python", default=sys.executable, help="a Python that has TensorFlow and psutil")
    options = parser.parse_args()
    print("| Case | Input | Feedline, samples/s | Peer | Samples/s | Ratio | Feedline, MiB | Peer, MiB |")
    print("|---|--:|--:|---|--:|--:|--:|--:|")
    for name in options.only:
        for megabytes in options.megabytes:
            print(compare(name, megabytes, options), flush=True)


if __name__ == "__main__":
    main()
