"""A framework of its own, which shares the cluster with Stower's: it runs a command N times.

stower up -- python examples/second_framework.py 20 sleep 1
"""

import sys

from stower.client import Framework, Offer, Resources, StowerError, Task, TaskState

SIZE = Resources(milli_cpus=500, memory=32 << 20)


def run_all(framework, count, command):
    """Return the numbers of the jobs that failed."""
    waiting = list(range(count))
    launched = {}  # Job numbers, by task id.
    failed = []
    framework.demand(SIZE, len(waiting))

    for event in framework:
        if isinstance(event, Offer):
            fit = event.resources.holds(SIZE, len(waiting)) if "host" in event.runtimes else 0
            jobs, waiting = waiting[:fit], waiting[fit:]
            tasks = [Task(command, SIZE, env={"JOB": str(job)}) for job in jobs]
            launched.update((task.id, job) for task, job in zip(tasks, jobs, strict=True))
            framework.accept(event, tasks)  # What they leave of the offer is declined.
            print(f"offered {event.resources} on {event.node}: launched {len(tasks)}", flush=True)
        elif event.state.final and event.task in launched:
            job = launched.pop(event.task)
            if event.state is TaskState.DROPPED:  # It never started, so it is safe to try again.
                waiting.insert(0, job)
            elif event.state is not TaskState.EXITED or event.exit_code != 0:
                print(f"job {job} failed: {event.message or event.exit_code}")
                failed.append(job)
        framework.demand(SIZE, len(waiting))
        if not waiting and not launched:
            break
    return failed


def main():
    if len(sys.argv) < 3 or not sys.argv[1].isdecimal() or not int(sys.argv[1]):
        return f"usage: {sys.argv[0]} COUNT COMMAND..."
    count = int(sys.argv[1])
    try:
        with Framework("repeat") as framework:
            failed = run_all(framework, count, sys.argv[2:])
    except StowerError as error:
        return str(error)
    print(f"{count - len(failed)} of {count} jobs succeeded")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
