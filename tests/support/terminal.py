"""terminal.py COMMAND [AWAITED KEYS]...: run a command in a terminal of 31 lines, and type at it.

Each time AWAITED has appeared, KEYS are typed. The keys RESIZE make it 44 lines high instead.
"""

import codecs
import contextlib
import os
import pty
import select
import signal
import sys
import termios

command, *script = sys.argv[1:]
pid, terminal = pty.fork()
if not pid:
    termios.tcsetwinsize(0, (31, 90))
    os.execvp("sh", ["sh", "-c", f"exec {command}"])
seen = b""
with contextlib.suppress(OSError):  # That is how a terminal ends.
    while True:
        if not select.select([terminal], [], [], 0.2)[0]:
            if termios.tcgetwinsize(terminal)[0] == 44:  # It may not have been listening yet.
                os.kill(pid, signal.SIGWINCH)
            continue
        if not (data := os.read(terminal, 4096)):
            break
        seen += data
        if script and script[0].encode() in seen:
            _, keys, *script = script
            if keys == "RESIZE":
                termios.tcsetwinsize(terminal, (44, 90))
            else:
                os.write(terminal, codecs.decode(keys, "unicode_escape").encode())
sys.stdout.buffer.write(seen.replace(b"\r", b""))
sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
