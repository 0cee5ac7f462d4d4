"""Runs the reproducer of every `fail` in a report, and of a sample of its passes, where gradlint cannot be imported.

gradlint scan --json > scan.json; python benchmarks/reproducers.py scan.json [--python OTHER/bin/python]
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from gradlint.report import store
from gradlint.repro import script
from gradlint.repro.confirm import Ending, disagreement

# One import of torch serves every script, each in a process of its own. A script that starts ranks needs a new one.
DRIVER = """
import json, os, runpy, subprocess, sys
sys.modules["gradlint"] = None
import torch, torch._dynamo
for path in sys.stdin.read().split():
    log = open(path + ".log", "w")
    if "def as_rank" in open(path).read():
        status = subprocess.call([sys.executable, path], stdout=log, stderr=log)
    elif pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    else:
        os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2)
        main = runpy.run_path(path)["main"]
        try:
            status = main()
        except Exception as error:
            status = print(repr(error)) or 2
        sys.stdout.flush()
        os._exit(status)
    print(json.dumps([status, open(path + ".log").read()]), flush=True)
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("--python", default=sys.executable, help="the interpreter that runs the scripts")
    parser.add_argument("--passes", type=int, default=500, help="how many passing cases to sample")
    options = parser.parse_args()
    report = store.load(options.report)
    passes = [result for result in report.results if result.status == "pass"]
    results = [result for result in report.results if result.status == "fail"]
    results += random.Random(0).sample(passes, min(options.passes, len(passes)))
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"case{index}.py") for index in range(len(results))]
        for path, result in zip(paths, results, strict=True):
            path.write_text(script.code(result, report.environment))
        names = "\n".join(path.name for path in paths)
        ran = subprocess.check_output([options.python, "-c", DRIVER], input=names, text=True, cwd=folder)
    agreed = {"fail": 0, "pass": 0}
    for result, (status, log) in zip(results, map(json.loads, ran.splitlines()), strict=True):
        if instead := disagreement(result, Ending(status, log, log)):
            print(f"{result.status}, but {instead}: {result.id}\n{log[-600:]}")
        else:
            agreed[result.status] += 1
    for status, count in agreed.items():
        print(f"{status}: {count} of {sum(result.status == status for result in results)} scripts agree")
    return int(sum(agreed.values()) < len(results))


if __name__ == "__main__":
    sys.exit(main())
