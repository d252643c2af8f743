import contextlib

import pytest

from tests.support.framework import Framework
from tests.support.kubernetes.control import ControlPlane
from tests.support.kubernetes.kubelets import Kubelets
from tests.support.mesos import Mesos


@pytest.fixture(scope="package")
def control():
    with ControlPlane() as plane:
        yield plane


@pytest.fixture
def kubelets(control):
    with Kubelets(control) as started:
        yield started


@pytest.fixture
def on_kubernetes(control, kubelets):
    with contextlib.ExitStack() as stack:

        def start(*options, kubeconfig=None):
            given = ("--driver=kubernetes", f"--kubeconfig={kubeconfig or control.kubeconfig()}")
            return stack.enter_context(Framework(*given, *options))

        yield start


@pytest.fixture
def mesos():
    with Mesos() as started:
        yield started


@pytest.fixture
def on_mesos(mesos):
    with contextlib.ExitStack() as stack:

        def start(*options, master=None):
            given = ("--driver=mesos", f"--master={master or mesos.leader.url}")
            return stack.enter_context(Framework(*given, *options))

        yield start
