import pytest

from support.labelled_archive import write_labelled_archive


@pytest.fixture(scope="session")
def archive_arguments(tmp_path_factory):
    return write_labelled_archive(tmp_path_factory.mktemp("fleet"))
