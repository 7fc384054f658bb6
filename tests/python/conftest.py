import os

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _scratch_environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("caches")
    os.environ["NARROWCAST_STORE"] = str(folder / "store.sqlite")
    os.environ["NARROWCAST_TUNE"] = "off"
    # PyTorch's cache of compiled graphs would not notice a change in our operators.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
