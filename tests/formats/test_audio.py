"""Sound files."""

import numpy as np
import pytest
import soundfile

import feedline as fl

SOUND = np.random.default_rng(0).integers(-(2**15), 2**15, (20_000, 2), dtype=np.int16)


@pytest.mark.parametrize(("name", "subtype"), [("a.WAV", "PCM_16"), ("é.wav", "PCM_24"), ("a.flac", "PCM_16")])
def test_sound_is_scaled_with_frames_first(tmp_path, name, subtype):
    soundfile.write(tmp_path / name, SOUND, 8000, subtype)
    (tmp_path / "notes.txt").touch()
    (sample,) = fl.read_audio(tmp_path, with_path=True)
    np.testing.assert_array_equal(sample.pop("audio"), (SOUND / 2**15).astype(np.float32), strict=True)
    assert sample == {"rate": 8000, "path": str(tmp_path / name)}


def test_mono_has_one_channel_and_stays_within_one(tmp_path):
    soundfile.write(tmp_path / "a.wav", [0.5, -1.5, 2], 8000, "FLOAT")
    (sample,) = fl.read_audio(tmp_path)
    assert sample["audio"].tolist() == [[0.5], [-1], [1]]


@pytest.mark.parametrize("format", ["WAV", "WAVEX", "RF64", "W64", "FLAC", "AIFF", "AU", "CAF", "OGG", "NIST"])
@pytest.mark.parametrize("kept", [0, 0.7])
def test_a_cut_file_is_refused(tmp_path, format, kept):
    path = tmp_path / "cut"
    soundfile.write(path, SOUND, 8000, format=format)
    assert len(next(iter(fl.read_audio(path)))["audio"]) == len(SOUND)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(fl.FeedlineError, match=r"/cut'.*(cut short|damaged)"):
        list(fl.read_audio(path))


def test_a_wav_that_was_written_to_a_pipe(tmp_path):
    path = tmp_path / "a.wav"
    soundfile.write(path, SOUND, 8000)
    content = bytearray(path.read_bytes())
    content[4:8] = content[40:44] = b"\xff" * 4
    path.write_bytes(content)
    assert next(iter(fl.read_audio(path)))["audio"].shape == SOUND.shape
