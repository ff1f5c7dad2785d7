import os

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
torch.set_num_threads(1)
os.environ.pop("PYTEST_ADDOPTS", None)  # or it would change what the tests' own runs of pytest print


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
