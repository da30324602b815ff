import pytest

from tests.support.adapters import write_adapter


@pytest.fixture(scope="session")
def adapters(tmp_path_factory, tiny_folder):
    """A folder of adapters, each named for its rank."""
    folder = tmp_path_factory.mktemp("adapters")
    for rank in (1, 2, 3, 9):
        write_adapter(folder / str(rank), tiny_folder, seed=rank, rank=rank)
    return folder
