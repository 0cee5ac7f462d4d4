"""Goes on with a run after the script has replaced its process, with `os.exec*`.

The new program could not print the report or set the exit status. So the process becomes the same `gradlint run`
command again, which starts that program as its child in place of the script, and waits for it.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NoReturn

from gradlint.audit.processes import endings
from gradlint.audit.processes.bootstrap import PLAN_VARIABLE, warn

# This variable names the file that holds the Replacement.
_VARIABLE = "GRADLINT_REPLACEMENT"
_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
# A shell exits with this status when it cannot run a file.
_CANNOT_RUN = 126
_real_execve = os.execve


def _gets_the_terminals_keys() -> bool:
    """Returns whether Ctrl-C reaches this process group from a terminal, and with it the child."""
    if not hasattr(os, "tcgetpgrp"):
        return True
    try:
        with open("/dev/tty") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


@dataclass(frozen=True)
class Replacement:
    """The program that the script asked for, and the folder of the run that it belongs to."""

    run_folder: str
    path: str
    argv: Sequence[str]
    env: Mapping[str, str]
    cwd: str

    @classmethod
    def pending(cls) -> Replacement | None:
        path = os.environ.pop(_VARIABLE, None)
        return cls(**json.loads(Path(path).read_text())) if path else None

    def restart(self, arguments: Sequence[str], cwd: str, env: Mapping[str, str]) -> NoReturn:
        """Runs `gradlint` with these arguments in this process, where and as it was first started."""
        path = Path(self.run_folder, "replacement")
        path.write_text(json.dumps(asdict(self)))
        os.chdir(cwd)
        # `-m gradlint` would let the files of the working folder hide the modules that gradlint imports.
        home = str(Path(__file__).parents[3])
        code = (
            f"import sys; sys.path = [*filter(None, sys.path), {home!r}]; import gradlint.cli as c; sys.exit(c.main())"
        )
        _real_execve(sys.executable, [sys.executable, "-c", code, *arguments], {**env, _VARIABLE: str(path)})

    def run(self) -> tuple[int, bool]:
        """Returns the program's exit status, as a shell gives it, and whether it was asked to end."""
        env = {**self.env, PLAN_VARIABLE: os.environ[PLAN_VARIABLE]}
        try:
            process = subprocess.Popen(self.argv, executable=self.path, env=env, cwd=self.cwd, close_fds=False)
        except OSError as error:
            warn(f"the script replaced itself with {self.path}, which cannot run: {error.strerror}")
            return _CANNOT_RUN, False
        received = set()

        def forward(number: int, frame: object) -> None:
            received.add(number)
            if not (signal.Signals(number).name in ("SIGINT", "SIGQUIT") and _gets_the_terminals_keys()):
                process.send_signal(number)

        for number in (getattr(signal, name) for name in _FORWARDED if hasattr(signal, name)):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, forward)
        code = process.wait()
        return (128 - code if code < 0 else code), bool(code and received & {signal.SIGINT, *endings.TERMINATING})
