import pytest

from support.http_receivers import Receiver


@pytest.fixture
def receiver():
    with Receiver() as server:
        yield server
