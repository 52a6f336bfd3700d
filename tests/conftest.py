from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared():
    """The folder of real data files, which lies beside the checkout if anywhere."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real data files aren't here")
    return folder
