"""A disk that takes time to commit, and keeps or loses the commit that a crash interrupts."""

import functools

import msgspec

from stower.common.model.values import payload_from_json, payload_to_json
from stower.common.runtime.loop import WriteError
from stower.common.runtime.waiting import sleep

_encode = msgspec.json.Encoder(enc_hook=payload_to_json).encode
_decoder = functools.cache(lambda kind: msgspec.json.Decoder(kind, dec_hook=payload_from_json))


class Disk:
    def __init__(self, random):
        self._random = random
        self.tables = {}
        self.reactor = None
        self.full = False
        self.latency = 0.001
        self._unsynced = None

    def load(self, table, kind):
        return {key: _decoder(kind).decode(v) for key, v in self.tables.get(table, {}).items()}

    def put(self, table, key, value):
        self.tables.setdefault(table, {})[key] = _encode(value)

    async def write(self, writes):
        if self.full:
            raise WriteError("the disk is full")
        self._unsynced = writes
        await sleep(self.reactor, self.latency * self._random.uniform(0.5, 1.5))
        if self._unsynced:
            self._sync()

    def crash(self):
        if self._unsynced and self._random.random() < 0.5:
            self._sync()
        self._unsynced = None

    def _sync(self):
        for (table, key), value in self._unsynced.items():
            if value is None:
                self.tables.get(table, {}).pop(key, None)
            else:
                self.put(table, key, value)
        self._unsynced = None
