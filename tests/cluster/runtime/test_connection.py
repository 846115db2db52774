"""The private Ray, as a user's program starts it: without the environment that keeps the other tests quiet."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest
import ray
from ray.util.client.worker import Worker

from tests.cluster.support import deploy
from tests.support.clusters import fixed_cluster, is_running, psutil, wait_for

pytestmark = pytest.mark.slow

# Every Python process of the program loads this. It records each attempt to reach another host, and prevents it.
GUARD = """
import os, sys

def guard(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in (None, "localhost", "127.0.0.1", "::1"):
        with open(os.path.join(os.path.dirname(__file__), "attempts"), "a") as attempts:
            print(host, file=attempts)
        raise OSError("refused by the test")

sys.addaudithook(guard)
open(os.path.join(os.path.dirname(__file__), f"guarded-{os.getpid()}"), "w").close()
"""
PRELUDE = """
import json, os, sys, threading, time
from tests.cluster.support import *
from tests.support.stub import Stub
"""
KEPT = ("PATH", "PYTHONPATH", "HF_HOME", "XDG_CACHE_HOME")


@pytest.fixture
def start(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(GUARD)
    (tmp_path / "home").mkdir()
    programs = []

    def start(code, **variables):
        environment = {name: os.environ[name] for name in KEPT} | {"HOME": str(tmp_path / "home")} | variables
        environment |= {"PYTHONPATH": f"{tmp_path}{os.pathsep}{environment['PYTHONPATH']}", "RAY_TMPDIR": folder}
        command = [sys.executable, "-u", "-c", PRELUDE + textwrap.dedent(code)]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        programs.append(subprocess.Popen(command, env=environment, text=True, start_new_session=True, **pipes))
        return programs[-1]

    with tempfile.TemporaryDirectory(prefix="r.", dir="/tmp", ignore_cleanup_errors=True) as folder:
        yield start
        for program in programs:
            program.kill()
            program.communicate()


def descendants(program):
    return psutil.Process(program.pid).children(recursive=True)


def test_it_is_private_quiet_and_gone_at_exit(start, tmp_path):
    program = start("""
        import logging
        logging.getLogger("rayform").setLevel(logging.ERROR)
        made = []
        def make():
            made.append(deploy(Stub(on_start=tell_state)))
        thread = threading.Thread(target=make)  # Ray must outlive the thread that needed it first.
        thread.start()
        thread.join()
        os.kill(made[0].stats().replicas[0].pid, 9)
        home = inspect(made[0], "__import__('os').environ['HOME']")
        print(json.dumps([home, os.environ["HOME"], "torch" in sys.modules]))
        input()
    """)
    assert json.loads(program.stdout.readline()) == [str(tmp_path / "home")] * 2 + [False]
    processes = descendants(program)
    [dashboard] = [process for process in processes if any("dashboard.py" in word for word in process.cmdline())]
    assert (tmp_path / f"guarded-{dashboard.pid}").exists()
    [log] = Path(dashboard.environ()["HOME"]).glob("logs/dashboard.log")
    wait_for(lambda: "Usage reporting is disabled" in log.read_text())  # It says so after the cloud probe's turn.
    connections = [each for process in (psutil.Process(program.pid), *processes) for each in connections_of(process)]
    addresses = {address.ip for each in connections for address in (each.laddr, each.raddr) if address}
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert program.communicate("\n") == ("", "")
    assert program.returncode == 0
    wait_for(lambda: not any(is_running(process.pid) for process in processes))
    assert not (tmp_path / "attempts").exists()
    assert not list((tmp_path / "home").iterdir())


def connections_of(process):
    try:
        return psutil.Process(process.pid).net_connections()
    except psutil.NoSuchProcess:
        return []


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_frees_the_requests_and_a_signal_leaves_nothing_behind(start, ending):
    program = start("""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        deployment = deploy(Stub(on_start=tell_state))
        def hang():
            for output in deployment.client.run([ask("quick"), ask("!hang")]):
                print("running")
        try:
            hang()
        except KeyboardInterrupt:
            pass
        while inspect(deployment, "len(engine.requests)") != "1":
            time.sleep(0.1)
        hang()
    """)
    assert program.stdout.readline() == "running\n"
    os.killpg(program.pid, signal.SIGINT)  # As a terminal does.
    assert program.stdout.readline() == "running\n"
    processes = descendants(program)
    program.send_signal(ending)
    _, errors = program.communicate()
    assert program.returncode != 0
    assert errors.endswith("KeyboardInterrupt\n") if ending == signal.SIGINT else errors == ""
    wait_for(lambda: not any(is_running(process.pid) for process in processes))


def test_it_works_in_a_child_process_and_in_an_event_loop_and_refuses_a_late_fork(start, tmp_path):
    """The same Ray shows that a worker's threads give way soon when they wait."""
    program = start(f"""
        import asyncio, multiprocessing
        def make_openmp_tell(config):
            os.environ["OMP_DISPLAY_ENV"] = "verbose"
            os.dup2(os.open({str(tmp_path / "openmp")!r}, os.O_WRONLY | os.O_CREAT), 2)
            import torch
            return Stub()(config)
        async def answer():
            print(texts(deploy(make_openmp_tell), [ask("in a loop")]))
        def fork(target):
            child = multiprocessing.get_context("fork").Process(target=target)
            child.start()
            child.join()
        def child():
            asyncio.run(answer())
            fork(deploy)
        fork(child)
    """)
    output, errors = program.communicate()
    assert output == "['in a loop']\n"
    assert errors.endswith("use the 'spawn' start method\n")
    assert "GOMP_SPINCOUNT = '10000'" in (tmp_path / "openmp").read_text()


def test_a_url_is_no_address_to_join(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "ray://127.0.0.1:1")
    with pytest.raises(ValueError, match=r"must be auto or host:port, got ray://127.0.0.1:1; from afar, submit a job"):
        deploy()


def test_it_joins_the_cluster_that_ray_address_names_and_leaves_it_as_it_was(start):
    with fixed_cluster(cpus=2) as cluster:
        quiet = {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
        program = start("print(deploy().stats().replicas[0].node_id)", **quiet, RAY_ADDRESS=cluster.address)
        assert program.communicate() == (f"{cluster.head_node.node_id}\n", "")
        wait_for(lambda: ray.available_resources().get("CPU") == 2)


def test_ray_client_is_refused(monkeypatch):
    """Ray's client gets a worker that has connected, and no server, since Ray's own often dies as it starts."""
    worker = object.__new__(Worker)
    worker._has_connected, worker._in_shutdown = True, False
    monkeypatch.setattr(ray.util.client.ray.get_context(), "client_worker", worker)
    with pytest.raises(ValueError, match=r"does not run under Ray Client \(ray://\); run this on a node, or submit"):
        deploy()
