"""Tells whether an engine may have rotated the start of a container's log away."""

import os
from typing import Any


def may_lack_start(inspection: dict[str, Any]) -> bool:
    """An engine marks no rotation. It deletes a file only once it has as many as it keeps."""
    options = inspection["HostConfig"]["LogConfig"].get("Config") or {}
    files, path = str(options.get("max-file", "")), inspection.get("LogPath")
    return bool(path) and files.isdecimal() and os.path.exists(f"{path}.{int(files) - 1}")
