import pytest

from tests.optim.helpers import BUILDERS
from torchtrace.optim.kernel.engine import Kernel


@pytest.fixture(params=["kernel", "tensors"], autouse=True)
def engine(request, monkeypatch, caplog):
    """Every test runs on both: ordinary weights on the CPU take the first, and all else the second."""
    if request.param == "tensors":
        monkeypatch.setattr(Kernel, "suits", lambda layout: False)
    yield
    assert not [r for r in caplog.get_records("call") if "cannot be made a kernel" in r.message]


@pytest.fixture(params=BUILDERS)
def build(request):
    return BUILDERS[request.param]
