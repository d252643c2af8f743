"""The table of commands. A command's module is imported only when the command is run."""

import importlib
from types import ModuleType

from stower.cli.base.parser import Parser

# Each command's module and purpose, grouped as in the help.
COMMANDS = {
    "A cluster on this machine": {
        "up": ("launch.local", "start a master, a framework and nodes"),
        "down": ("launch.local", "stop what `stower up` has started, and its containers"),
    },
    "Containers": {
        "run": ("jobs.run", "run a container, now or as soon as there is room"),
        "create": ("jobs.run", "create a container, to be started later"),
        "exec": ("jobs.run", "run another command in a running container"),
        "cp": ("jobs.copying", "copy files into or out of a container, an array or a gang"),
        "forward": ("jobs.forward", "reach a container's port, such as a notebook's, on localhost"),
        "ps": ("jobs.listing", "list containers"),
        "top": ("cluster.usage", "show what running containers really use"),
        "arrays": ("jobs.arrays", "list arrays, and how far each has come"),
        "history": ("jobs.history", "list the runs that have ended, also of removed containers"),
        "logs": ("jobs.containers", "print a container's output"),
        "wait": ("jobs.containers", "wait for containers to end, and print their exit statuses"),
        "retry": ("jobs.retry", "run again what failed, and what was skipped because of it"),
        "start": ("jobs.containers", "start containers"),
        "stop": ("jobs.containers", "stop containers"),
        "suspend": (
            "jobs.suspension",
            "freeze jobs and free their CPUs, or hold queued ones",
        ),
        "resume": ("jobs.suspension", "let suspended jobs go on"),
        "update": ("jobs.update", "change a job's priority, time limit or constraints"),
        "kill": ("jobs.containers", "send containers a signal"),
        "rm": ("jobs.containers", "remove containers"),
        "inspect": ("jobs.containers", "print all that is known of containers"),
        "events": ("jobs.containers", "follow what happens to containers"),
        "info": ("cluster.status", "print totals for the cluster"),
        "version": ("cluster.status", "print the versions of this command and of the cluster"),
    },
    "The cluster's side": {
        "dashboard": ("cluster.dashboard", "show the cluster in a browser"),
        "nodes": ("cluster.status", "list nodes and what is used of them"),
        "gpus": ("cluster.usage", "list GPUs, with who has each and how busy it is"),
        "sites": ("cluster.status", "list sites, and how many of each flavor each can still take"),
        "volumes": (
            "cluster.volumes",
            "list volumes and their claims; create, release or remove one",
        ),
        "images": ("cluster.images", "list images and their owners; share one with others"),
        "pool": (
            "cluster.pool",
            "show the machines that were bought for the queue, and their cost",
        ),
        "queue": ("cluster.status", "list the containers that wait, and why"),
        "why": ("jobs.why", "say why a container waits, or why it runs where it does"),
        "shares": ("cluster.status", "list users, with what they have and may have"),
        "usage": ("cluster.accounting", "add up what users and projects have booked and used"),
        "offers": (
            "cluster.status",
            "list recent offers: what was packed on each, and what declined",
        ),
        "reserve": ("cluster.reservations", "keep nodes or GPUs for users, or for maintenance"),
        "reservations": ("cluster.reservations", "list the reservations that have not ended"),
        "drain": ("cluster.status", "place nothing more on a node, and move what can be moved"),
        "forget": ("cluster.status", "declare that an unreachable node is gone for good"),
        "reload": ("admin.reloading", "apply the changed file of settings, without a restart"),
        "backup": ("admin.state", "copy the state of master and framework, while they run"),
        "restore": ("admin.restore", "put a backup back; the nodes say what has happened since"),
        "simulate": ("offline.simulate", "see how a list of tasks would fare on a list of nodes"),
        "replay": ("offline.replay", "feed a recording to the scheduler, and show its decisions"),
    },
    "A cluster of many hosts and users": {
        "init": ("admin.trust", "make a cluster's certificate authority and configuration"),
        "token": ("admin.trust", "print a token with which nodes can join"),
        "user": ("admin.trust", "list users, or write the certificate of a user or a framework"),
        "login": ("admin.login", "store your certificate, for `stower` and `docker` to use"),
        "whoami": ("admin.login", "print who the cluster takes you for"),
        "revoke": ("admin.trust", "shut out a user, a node, a framework or all tokens"),
        "rotate": ("admin.rotation", "replace the key of the certificate authority"),
        "migrate": ("admin.state", "move the state between SQLite and PostgreSQL"),
    },
    "This installation": {
        "doctor": (
            "doctor",
            "check the engine, sockets, certificates and clocks, and say what to do",
        ),
        "completion": ("completion", "print what a shell needs to complete these commands"),
        "units": ("launch.units", "write systemd units for the master, framework and executor"),
    },
    "One process each": {
        "master": ("launch.daemons", "run a master"),
        "framework": ("launch.daemons", "run the framework, which serves the Docker API"),
        "executor": ("launch.daemons", "run a node"),
    },
}
ALL_COMMANDS = {name: entry for group in COMMANDS.values() for name, entry in group.items()}


def import_command(name: str) -> ModuleType:
    module, _ = ALL_COMMANDS[name]
    return importlib.import_module(f"stower.cli.{module}")


def run_command(name: str, argv: list[str], kind: type[Parser] = Parser) -> int:
    _, purpose = ALL_COMMANDS[name]
    parser = kind(
        prog=f"stower {name}", description=f"{purpose[0].upper()}{purpose[1:]}.", allow_abbrev=False
    )
    command = getattr(import_command(name), name)
    status: int | None = command(parser, argv)
    return status or 0
