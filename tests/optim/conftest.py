import pytest

from tests.optim.helpers import BUILDERS


@pytest.fixture(params=BUILDERS)
def build(request):
    return BUILDERS[request.param]
