"""The job options as the `stower` command and the Python client know them.

`make options` generates this file from `framework/core/model/options.py`. Importing that table
itself would make `stower run` take twice as long to start.
"""

# fmt: off
# ruff: noqa: E501

from typing import NamedTuple, TypedDict


class JobFlag(NamedTuple):
    flag: str
    label: str
    keyword: str
    metavar: str  # The flag takes no value if this is empty.
    is_list: bool
    help: str


JOB_FLAGS = (
    JobFlag("--priority", "stower.priority", "priority", "N", False, "higher goes first (default: 0)"),
    JobFlag("--queue-timeout", "stower.queue-timeout", "queue_timeout", "TIME", False, "give up waiting for room after this long; 0 gives up at once"),
    JobFlag("--time-limit", "stower.time-limit", "time_limit", "TIME", False, "stop the job after it has run this long; 'unlimited' declines a default"),
    JobFlag("--constraint", "stower.constraint", "constraint", "RULE", True, "run only on nodes like this: disk==ssd, site!=west, node==~gpu*"),
    JobFlag("--site", "stower.site", "site", "NAME,...", True, "run only at one of these sites"),
    JobFlag("--affinity", "stower.affinity", "affinity", "RULE", True, "run only beside, or away from: container==db, image==redis, app!=web"),
    JobFlag("--strategy", "stower.strategy", "strategy", "NAME", False, "how the node is chosen: pack, spread or best-fit (default: the operator's)"),
    JobFlag("--gang", "stower.gang", "gang", "NAME:SIZE", False, "SIZE containers start together; with --count, SIZE may be left out"),
    JobFlag("--gang-failure", "stower.gang-failure", "gang_failure", "WHAT", False, "when a member fails, the others: stop (the default) or continue"),
    JobFlag("--after", "stower.after", "after", "NAME[:WHEN]", True, "wait for a container, array or gang; WHEN is ok (default), failed, any or each"),
    JobFlag("--not-before", "stower.not-before", "not_before", "TIME", False, "start no sooner than this date, or than this long after its creation"),
    JobFlag("--max-parallel", "stower.max-parallel", "max_parallel", "N", False, "run at most N members of the array at a time"),
    JobFlag("--max-failures", "stower.max-failures", "max_failures", "N", False, "once N members of the array have failed, skip those that have not started"),
    JobFlag("--retries", "stower.retries", "retries", "N", False, "after a failure, run the job afresh on any node, up to N times"),
    JobFlag("--retry-on", "stower.retry-on", "retry_on", "CAUSE,...", True, "retry only on these exit statuses and outcomes"),
    JobFlag("--warn", "stower.warn", "warn", "SIGNAL@TIME", False, "send this signal so long before the time limit"),
    JobFlag("--detach-timeout", "stower.detach-timeout", "detach_timeout", "TIME", False, "stop the job once no client has been attached to it for this long"),
    JobFlag("--preemptible", "stower.preemptible", "preemptible", "", False, "let the job be stopped and queued again for others"),
    JobFlag("--on-preempt", "stower.on-preempt", "on_preempt", "WHAT", False, "make the job preemptible; for a preemption or when idle: stop or suspend it"),
    JobFlag("--idle-timeout", "stower.idle-timeout", "idle_timeout", "TIME", False, "end the job once its GPUs have done nothing for this long; 0 for never"),
    JobFlag("--gpu-memory", "stower.gpu-memory", "gpu_memory", "SIZE", False, "a part of one GPU that has this much memory, on any model"),
    JobFlag("--supervisor", "stower.supervisor", "supervisor", "", False, "the job submits others and waits for them, so leave room for those"),
    JobFlag("--split", "stower.split", "split", "HOW", False, "how a group is divided among sites: fill, spread or one-region"),
    JobFlag("--group", "stower.group", "group", "NAME", False, "the group for --sticky and --split (default: the array's, gang's or job's name)"),
    JobFlag("--project", "stower.project", "project", "NAME", False, "count the job toward this project in `stower usage`"),
    JobFlag("--gpu-share", "stower.gpu-share", "gpu_share", "PART", False, "a part of one GPU, such as 0.25"),
    JobFlag("--wait-for-start", "stower.wait-for-start", "wait_for_start", "", False, "answer `start` only once the job runs, and stop the job if the client hangs up"),
    JobFlag("--flavor", "stower.flavor", "flavor", "NAME,...", True, "a named size, or several by preference; see `stower sites`"),
    JobFlag("--reschedule", "stower.reschedule", "reschedule", "on-node-failure", False, "replace the job if its node fails or is drained"),
    JobFlag("--sticky", "stower.sticky", "sticky", "VOLUME,...", True, "each member of the group claims its own volume, which its replacement takes over"),
    JobFlag("--volume-size", "stower.volume-size", "volume_size", "SIZE", False, "the size of each volume that is created for the job"),
)


class JobKeywords(TypedDict, total=False):
    priority: object
    queue_timeout: object
    time_limit: object
    constraint: object
    site: object
    affinity: object
    strategy: object
    gang: object
    gang_failure: object
    after: object
    not_before: object
    max_parallel: object
    max_failures: object
    retries: object
    retry_on: object
    warn: object
    detach_timeout: object
    preemptible: object
    on_preempt: object
    idle_timeout: object
    gpu_memory: object
    supervisor: object
    split: object
    group: object
    project: object
    gpu_share: object
    wait_for_start: object
    flavor: object
    reschedule: object
    sticky: object
    volume_size: object
