from dataclasses import dataclass


@dataclass
class Result:
    work: str
    ours: str
    peer: str
    target: str
    met: bool | None  # None if it has no target.
