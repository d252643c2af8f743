"""Run by .ci/packages under `stower up`: the installed copy is whole, and its dashboard works."""

import json
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

from stower import client

ROOT = Path(__file__).parents[1]
INSTALLED = Path(client.__file__).parents[1]
assert INSTALLED.is_relative_to(sys.prefix), INSTALLED

packages = [link.name for link in (ROOT / "src/stower").iterdir() if link.is_symlink()]
listing = ["git", "-C", ROOT, "ls-tree", "-r", "--name-only", "HEAD", *packages]
committed = set(subprocess.check_output(listing, text=True).splitlines())
files = (each for each in INSTALLED.rglob("*") if each.is_file() and each.suffix != ".pyc")
installed = {str(each.relative_to(INSTALLED)) for each in files}
assert installed == committed, sorted(installed ^ committed)

stower, direct = Path(sys.executable).with_name("stower"), urllib.request.ProxyHandler({})
with subprocess.Popen([stower, "dashboard"], stdout=subprocess.PIPE, text=True) as process:
    try:
        url, opener = process.stdout.readline().strip(), urllib.request.build_opener(direct)
        for file in (ROOT / "framework/api/dashboard/static").iterdir():
            assert opener.open(url + file.name).read(), file.name
        assert b"<title>Stower</title>" in opener.open(url).read()
        assert json.load(opener.open(f"{url}api/summary"))["nodes"] == {"ready": 1}
    finally:
        process.terminate()

with tempfile.TemporaryDirectory() as folder:
    subprocess.run([stower, "units", folder], check=True, stdout=subprocess.DEVNULL)
    assert f"ExecStart={stower} executor " in Path(folder, "stower-executor.service").read_text()
