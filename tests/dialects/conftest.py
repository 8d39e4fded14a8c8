import pytest

from tests.dialects.protocols import PROTOCOLS


@pytest.fixture(params=PROTOCOLS, ids=lambda protocol: protocol.name)
def protocol(request):
    return request.param
