import pytest

from tests.optim.helpers import BUILDERS
from torchtrace.optim import host


@pytest.fixture(params=["arrays", "tensors"], autouse=True)
def engine(request, monkeypatch):
    """Every test runs on both: small models take the first, and all else the second."""
    if request.param == "tensors":
        monkeypatch.setattr(host, "_MOST_WEIGHTS", 0)


@pytest.fixture(params=BUILDERS)
def build(request):
    return BUILDERS[request.param]
