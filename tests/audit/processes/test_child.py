"""The children of a script: those that train end in its report, and the others are left alone."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.posix


def test_spawned_ranks_are_told_apart_and_get_the_settings(run):
    Path("formulas.py").write_text("REFERENCES = {'Scale': lambda x, factor: x / 2}")
    source = """
import os, torch, training

def work(index):
    os.environ["RANK"] = str(1 - index)
    training.train(factor=2.0 - index)

if __name__ == "__main__":
    torch.multiprocessing.spawn(work, nprocs=2)
    torch.nn.Linear(4, 4)(torch.randn(2, 4)).tanh()
"""
    done = run(source, "--ignore", "square", "--references", "formulas.py")
    assert (done.status, done.findings) == (1, {(1, "Scale")})
    assert [member.rank for member in done.report.fleet] == [0, 1]
    assert {result.status for result in done.report.results if result.op == "square"} == {"skip"}
    assert "tanh" not in {result.op for result in done.report.results}
    assert {result.route for result in done.report.results if result.op == "Scale"} == {"reference"}


def test_forks_that_train_are_watched_and_those_that_load_data_are_not(run):
    source = """
import multiprocessing, torch, training
from gradlint.audit.session import current_watcher

class Rows(list):
    def __getitem__(self, index):
        torch.nn.Linear(2, 2)(torch.ones(2))
        return current_watcher() is None

def task(factor):
    training.train(factor)

assert all(torch.utils.data.DataLoader(Rows([0]), num_workers=1))
# The pool's worker is ended by SIGTERM, and the process is never joined.
with multiprocessing.get_context("fork").Pool(1) as pool:
    pool.map(task, [1.0])
multiprocessing.get_context("fork").Process(target=task, args=[2.0]).start()
"""
    done = run(source)
    assert (done.status, done.findings, done.stderr) == (1, {(1, "Scale")}, "")
    assert [member.finished for member in done.report.fleet] == [True, True]


def test_a_child_with_its_own_environment_trains_to_the_same_bits(run):
    Path("child.py").write_text(
        "import os, random, training\nrandom.seed(0)\n"
        "print(training.train().weight.tolist(), random.random(), flush=True)\nos._exit(0)"
    )
    source = """
import os, subprocess, sys
path = os.environ["PYTHONPATH"].partition(os.pathsep)[2]
subprocess.run([sys.executable, "child.py"], env={"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}, check=True)
"""
    done = run(source, "-o", "out.json")
    assert (done.status, done.stdout) == (0, subprocess.check_output([sys.executable, "child.py"], text=True))
    assert done.report.coverage.steps == 2 and not done.report.fleet


def test_children_that_do_not_train_load_no_audit_and_keep_their_sitecustomize(run, monkeypatch):
    Path("site_folder").mkdir()
    Path("site_folder/sitecustomize.py").write_text("OWNER = 'user'")
    monkeypatch.setenv("PYTHONPATH", str(Path("site_folder").absolute()), prepend=os.pathsep)
    Path("plain.py").write_text(
        "import sys\nprint(sys.modules['sitecustomize'].OWNER, sys.path, 'gradlint' in sys.modules)"
    )
    Path("infer.py").write_text(
        "import sys, torch\ntorch.nn.Linear(2, 2).eval()(torch.ones(2))\n"
        "print({'pydantic', 'torch._dynamo'} & set(sys.modules))"
    )
    done = run("import os, sys\nfor name in 'plain', 'infer': os.system(f'{sys.executable} {name}.py')")
    assert done.stdout == subprocess.check_output([sys.executable, "plain.py"], text=True) + "set()\n"
    assert done.status == 2 and "nothing was judged" in done.stderr


def test_a_killed_child_keeps_a_sound_run_from_passing(run):
    source = """
import os, signal, training
training.train()
if not os.fork():
    training.train()
    os.kill(os.getpid(), signal.SIGKILL)
os.wait()
"""
    done = run(source)
    assert done.status == 3 and not done.report.ok
    assert [member.finished for member in done.report.fleet] == [True, False]
    assert "killed or crashed" in " ".join(done.stdout.split())


def test_a_terminated_parent_ends_at_once_with_what_its_running_child_has_found(run):
    source = """
import multiprocessing, os, signal, training

def work(parent_end, own_end):
    parent_end.close()
    training.train(factor=2.0, steps=30)
    os.kill(os.getppid(), signal.SIGTERM)
    own_end.poll(None)

ends = multiprocessing.Pipe()
worker = multiprocessing.get_context("fork").Process(target=work, args=ends)
worker.start()
worker.join()
"""
    done = run(source)
    assert (done.status, done.findings) == (143, {(None, "Scale")})
    assert "still running" in " ".join(done.stdout.split())


def test_children_that_cannot_be_followed_are_listed_and_not_taken_for_fixed(run):
    venv.create("other")
    Path("elsewhere").mkdir()
    Path("elsewhere/torch.py").write_text("")
    Path("elsewhere/job.py").write_text("import torch")
    Path("empty.py").write_text("")
    source = """
import os, subprocess, sys
subprocess.run(["other/bin/python", "elsewhere/job.py"], env={}, check=True)
subprocess.run([sys.executable, "-I", "empty.py"], check=True)
subprocess.run([sys.executable, "-I", "-c", "pass"], check=True)
os.system(f"PYTHONPATH=. {sys.executable} empty.py")
os.system(f"PYTHONPATH=.:$PYTHONPATH {sys.executable} -X utf8 empty.py -I")
"""
    done = run(source, "--fix")
    foreign, isolated, replaced = (result.message for result in done.report.results)
    assert "cannot run gradlint" in foreign and "started with -I" in isolated and "replaces PYTHONPATH" in replaced
    assert done.status == 3 and done.stderr.count("--fix may not reach") == 3


def test_steps_stops_the_workers_and_the_parent_that_waits_for_them(run):
    source = """
import multiprocessing, training
context = multiprocessing.get_context("fork")
results = context.SimpleQueue()
context.Process(target=lambda: results.put(training.train(steps=10**9))).start()
results.get()
"""
    done = run(source, "--steps", "3")
    assert (done.status, done.report.coverage.steps) == (0, 3)
    assert done.stderr == "gradlint: stopped the script after 3 steps\n"


@pytest.mark.parametrize("before", ["pass", "training.train()"])
def test_a_worker_may_have_a_watch_block_of_its_own(run, before):
    source = f"""
import os, gradlint, training
if not os.fork():
    {before}
    with gradlint.watch(save=False) as watcher:
        training.train(factor=2.0)
    print("its own", len(watcher.report.findings))
else:
    os.wait()
"""
    done = run(source)
    assert (done.status, done.findings) == (1, {(None, "Scale")}) and "its own 1" in done.stdout


def test_a_child_that_shows_no_sign_before_its_backward_pass_lists_it_as_unseen(run):
    source = """
import os, torch
if not os.fork():
    torch.ones(3, requires_grad=True).sin().sum().backward()
else:
    os.wait()
"""
    done = run(source)
    assert done.status == 3 and done.report.coverage.backward_passes == 1 and done.report.coverage.unjudged
