"""Checks messages against Mesos's own .proto files, if MESOS_SOURCE names a checkout of it."""

import functools
import os
import sys
import tempfile
from pathlib import Path

from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

from tests.support.tools import run

SOURCE = os.environ.get("MESOS_SOURCE")
_FILES = [f"mesos/v1/{name}/{name}.proto" for name in ("scheduler", "master", "agent")]


@functools.cache
def _pool():
    with tempfile.NamedTemporaryFile() as out:
        options = [f"-I{Path(SOURCE, 'include')}", "--include_imports", f"-o{out.name}"]
        run(sys.executable, "-m", "grpc_tools.protoc", *options, *_FILES)
        files = descriptor_pb2.FileDescriptorSet.FromString(out.read()).file
    pool = descriptor_pool.DescriptorPool()
    for file in files:
        pool.Add(file)
    return pool


def mistakes(kind, message):
    """`kind` is such as "scheduler.Call". Unknown fields count, though Mesos would skip them."""
    if not SOURCE:
        return []
    parsed = message_factory.GetMessageClass(_pool().FindMessageTypeByName(f"mesos.v1.{kind}"))()
    try:
        json_format.ParseDict(message, parsed)
    except json_format.ParseError as error:
        return [f"{kind}: {error}"]
    return [f"{kind} lacks {field}" for field in parsed.FindInitializationErrors()]
