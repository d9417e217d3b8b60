import pytest

from tests.launch.fake_tools import FakeCluster


@pytest.fixture
def cluster(tmp_path):
    cluster = FakeCluster(tmp_path / "a b's")  # The space and the quote test shell quoting.
    yield cluster
    cluster.stop_trainers()
