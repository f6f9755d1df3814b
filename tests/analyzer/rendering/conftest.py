import pytest

from tests.analyzer.rendering import spiky_job
from tests.support.recorded import record


@pytest.fixture(scope="session")
def spiky(tmp_path_factory):
    """The trace folder of `spiky_job`."""
    folder = tmp_path_factory.mktemp("spiky")
    return record(folder, lambda: spiky_job.train(folder)).path
