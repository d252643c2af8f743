"""Run by .ci/packages under `stower up`: the installed copy serves every file of the dashboard."""

import json
import subprocess
import sys
import urllib.request
from pathlib import Path

from stower import client

assert Path(client.__file__).is_relative_to(sys.prefix), client.__file__
stower, direct = Path(sys.executable).with_name("stower"), urllib.request.ProxyHandler({})
with subprocess.Popen([stower, "dashboard"], stdout=subprocess.PIPE, text=True) as process:
    try:
        url, opener = process.stdout.readline().strip(), urllib.request.build_opener(direct)
        for file in (Path(__file__).parents[1] / "framework/dashboard/static").iterdir():
            assert opener.open(url + file.name).read(), file.name
        assert b"<title>Stower</title>" in opener.open(url).read()
        assert json.load(opener.open(f"{url}api/summary"))["nodes"] == {"ready": 1}
    finally:
        process.terminate()
