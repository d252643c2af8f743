"""Jobs through a cluster that is being broken. They write to a file, which is their judge."""

import contextlib
import itertools
import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from stower.common.api.client import ApiError
from stower.common.config.paths import pid_holder
from stower.common.errors import StowerError
from tests.support.tools import until

IMPATIENT = ["--node-timeout=1.5s", "--offer-timeout=1s"]


def patiently(call):
    """Call until the framework answers."""

    def attempt():
        try:
            return [call()]
        except ApiError as error:
            if error.status != 503:
                raise
        except StowerError:
            return None

    return until(attempt, seconds=120)[0]


class Jobs:
    def __init__(self, cluster, count):
        self._api, self._cluster, self.count = cluster.api, cluster, count
        self._ledger = cluster.folder / "starts"
        self._ledger.touch()

    def started(self):
        return Counter(map(int, self._ledger.read_text().split()))

    def run(self):
        """Return each job's exit status."""
        with ThreadPoolExecutor(24) as pool:
            return list(pool.map(self.run_one, range(self.count)))

    @contextlib.contextmanager
    def flowing(self, width):
        """Run jobs for as long as the block lasts, and then check them all."""
        numbers, over, statuses = itertools.count(), threading.Event(), {}

        def work():
            while not over.is_set():
                number = next(numbers)
                statuses[number] = self.run_one(number)

        with ThreadPoolExecutor(width) as pool:
            workers = [pool.submit(work) for _ in range(width)]
            try:
                yield
            finally:
                over.set()
            for worker in workers:
                worker.result()
        self.count = len(statuses)
        self.check_runs([statuses[number] for number in range(self.count)])

    def run_one(self, number):
        """As a careful client would: only a request that got no answer is in doubt."""
        api, path = self._api, f"/containers/job{number}"
        script = f"echo {number} >> {self._ledger}; sleep 0.{number % 4}; exit {number % 7}"
        config = {
            "Image": "host",
            "Cmd": ["sh", "-c", script],
            "HostConfig": {"NanoCpus": 250_000_000},
        }
        try:
            patiently(lambda: api.call("POST", "/containers/create", config, name=f"job{number}"))
        except ApiError as error:
            if error.status != 409:  # That would be our own first attempt.
                raise

        def start():
            """To be seen queued is no answer: that may not be stored yet."""
            if (phase := api.call("GET", f"{path}/json")["Stower"]["Phase"]) == "created":
                api.call("POST", f"{path}/start")
            return phase not in ("queued", "launching")

        until(lambda: patiently(start), seconds=120, pause=0.1)
        return patiently(lambda: api.call("POST", f"{path}/wait"))["StatusCode"]

    def check_runs(self, statuses):
        runs = self.started()
        wrong = {
            f"job{number}": (runs[number], status, self._cluster.inspect(f"job{number}")["State"])
            for number, status in enumerate(statuses)
            if (runs[number], status) != (1, number % 7)
        }
        assert not wrong and runs.total() == len(statuses) == self.count, wrong

    def check(self, statuses):
        self.check_runs(statuses)
        until(lambda: patiently(self._cluster.used) == 0)
        assert len(patiently(self._cluster.names)) == self.count


@contextlib.contextmanager
def strikes(jobs, count, strike):
    """Call `strike` so many times while the jobs run, spread evenly over their progress."""
    done, over = [], threading.Event()

    def keep_striking():
        for number in range(count):
            while jobs.started().total() < number * jobs.count * 0.9 / count:
                if over.wait(0.01):
                    return
            done.append(strike())

    thread = threading.Thread(target=keep_striking)
    thread.start()
    try:
        yield done
    finally:
        over.set()
        thread.join()


def kill_and_pause(cluster, count, kills, seed=0):
    """Run `count` jobs through `kills` SIGKILLs, and some SIGSTOPs. Return who was killed."""
    jobs, chance = Jobs(cluster, count), random.Random(seed)
    names = ["master", "framework", *cluster.nodes()]

    def pid(name):
        return until(lambda: pid_holder(cluster.folder / f"{name}.pid"))

    def strike():
        if chance.random() < 0.25:
            os.kill(paused := pid(chance.choice(names)), signal.SIGSTOP)
            time.sleep(chance.uniform(0.1, 2.5))  # The fault itself: past the time-outs, or not.
            os.kill(paused, signal.SIGCONT)
        os.kill(victim := pid(name := chance.choice(names)), signal.SIGKILL)
        until(lambda: pid_holder(cluster.folder / f"{name}.pid") != victim)
        return name

    with strikes(jobs, kills, strike) as victims:
        statuses = jobs.run()
    assert len(victims) == kills
    jobs.check(statuses)
    return Counter(victims)
