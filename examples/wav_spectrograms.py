"""Cut WAV files into spectrogram windows, labelled by folder: python wav_spectrograms.py [FOLDER]"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile
from numpy.lib.stride_tricks import sliding_window_view

import feedline as fl

RATE = 16_000
FRAME, HOP = 512, 160  # 32 ms of sound, every 10 ms.
WINDOW, SHIFT = 100, 50  # A second of frames, every half second.


def make_tones(folder: str) -> str:
    for hertz in (500, 2000):
        Path(folder, f"{hertz}Hz").mkdir()
        for seconds in (2, 3, 4):
            tone = 0.5 * np.sin(2 * np.pi * hertz * np.arange(seconds * RATE) / RATE)
            soundfile.write(Path(folder, f"{hertz}Hz", f"{seconds}s.wav"), tone, RATE)
    return folder


def windows(sound):
    if sound["rate"] != RATE:
        raise ValueError(f"the rate is {sound['rate']}, not {RATE}")
    mono = sound["audio"].mean(axis=1)
    mono = np.pad(mono, (0, max(0, FRAME + (WINDOW - 1) * HOP - len(mono))))  # A short file gives one window.
    frames = sliding_window_view(mono, FRAME)[::HOP] * np.hanning(FRAME)
    spectrogram = np.log1p(np.abs(np.fft.rfft(frames))).astype(np.float32)
    for start in range(0, len(spectrogram) - WINDOW + 1, SHIFT):
        yield spectrogram[start : start + WINDOW], Path(sound["path"]).parent.name


with tempfile.TemporaryDirectory() as scratch:
    folder = sys.argv[1] if len(sys.argv) > 1 else make_tones(scratch)
    train = fl.read_audio(folder, with_path=True).shuffle(seed=0).flat_map(windows).batch(8)
    with fl.load(train) as loader:
        for spectrograms, labels in loader:
            loudest = spectrograms[0].mean(axis=0).argmax() * RATE // FRAME
            print(f"{spectrograms.shape}; the first, from {labels[0]}, is loudest at {loudest} Hz")
