"""The three kinds of cluster behind one face. Each has the nodes n1 and n2, of 2 CPUs each."""

import contextlib
import signal

from tests.support.kubernetes.control import PODS
from tests.support.mesos.resources import bag
from tests.support.tools import until

NODES = ("n1", "n2")
_SOON = "--reschedule-after=0.2s"


class Native:
    def __init__(self, fixture):
        self._engines = dict(zip(NODES, fixture("engines"), strict=True))
        specs = (f"name={n},cpus=2,memory=8g,engine={e.address}" for n, e in self._engines.items())
        self.cluster = fixture("start_cluster")(*specs, options=["--node-timeout=1s", _SOON])

    def running(self):
        return sum(len(engine.ids()) for engine in self._engines.values())

    def signal(self, name, number):
        for engine in self._engines.values():
            for id in engine.ids(f"--filter=name={name}"):
                engine.docker("kill", f"--signal={number:d}", id)

    def remove_behind_its_back(self, name):
        found = self.cluster.inspect(name)
        self._engines[found["Node"]["Name"]].docker("rm", "-f", found["Stower"]["NameOnNode"])

    @contextlib.contextmanager
    def without_framework(self):
        self.cluster.signal("framework", signal.SIGSTOP)
        old = self.cluster.pid("framework")
        try:
            yield
        finally:
            self.cluster.signal("framework")
        until(lambda: self.cluster.pid("framework") != old)

    @contextlib.contextmanager
    def without_node(self, name):
        self.cluster.signal(name, signal.SIGSTOP)
        try:
            yield
        finally:
            self.cluster.signal(name, signal.SIGCONT)


class _Foreign:
    @contextlib.contextmanager
    def without_framework(self):
        self.cluster.kill()
        yield
        self.cluster.up()


class OnMesos(_Foreign):
    def __init__(self, fixture):
        self._mesos = mesos = fixture("mesos")
        self._agents = {name: mesos.add_agent(name, bag(cpus=2, mem=8192)) for name in NODES}
        self.cluster = fixture("on_mesos")(_SOON).connected()

    def running(self):
        return len(self._mesos.running())

    def signal(self, name, number):
        self._mesos.tasks(name)[-1].workload.signal(number)

    def remove_behind_its_back(self, name):
        self._mesos.kill(self._mesos.tasks(name)[-1])

    @contextlib.contextmanager
    def without_node(self, name):
        self._mesos.partition(self._agents[name])
        yield
        self._mesos.heal(self._agents[name])


class OnKubernetes(_Foreign):
    def __init__(self, fixture):
        self._control, self._kubelets = fixture("control"), fixture("kubelets")
        for name in NODES:
            self._kubelets.add_node(name, cpus=2)
        self.cluster = fixture("on_kubernetes")(_SOON).connected()

    def running(self):
        return len(self._kubelets.running())

    def signal(self, name, number):
        self._kubelets.runs(name)[-1].process.signal(number)

    def remove_behind_its_back(self, name):
        pod = self._kubelets.runs(name)[-1].pod["metadata"]["name"]
        self._control.call("DELETE", f"{PODS}/{pod}")

    @contextlib.contextmanager
    def without_node(self, name):
        self._kubelets.set_away(name, True)
        yield
        self._kubelets.set_away(name, False)


WORLDS = {"native": Native, "mesos": OnMesos, "kubernetes": OnKubernetes}
