import contextlib
import os
import sys

import pytest

pytest.register_assert_rewrite("tests.recorder.harness")

from tests.recorder.harness import Lab, Server  # noqa: E402

os.environ.setdefault("OMP_NUM_THREADS", "1")
if sys.platform == "linux":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


@pytest.fixture(scope="session")
def torch_server():
    with contextlib.closing(Server("torch", "torch._dynamo", "pyarrow")) as server:
        yield server


@pytest.fixture
def lab(tmp_path, request):
    with contextlib.closing(Lab(tmp_path, lambda: request.getfixturevalue("torch_server"))) as lab:
        yield lab
