"""One local cluster from `up` to `down`. Starting it is costly, so a single test takes it through every check."""

import json
import os
import re
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import s3fs

from .command_line import PROGRAM
from .scenario import NODES, VICTIM, check_node_loss_and_reuse

LOOPBACK = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
AWKWARD_ARGUMENTS = ["two words", "$HOME", "it's", "; exit 0", "", "--json", "*"]
# It sees every program, where SPY sees only Python, but it makes Ray's threads many times slower.
IS_TRACED = "TEST_STRACE" in os.environ

SPY = """
import os, sys

def audit(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    with open(os.path.join(os.path.dirname(__file__), "contacts"), "a") as file:
        file.write(f"{os.path.basename(sys.argv[0])} {host}\\n")

sys.addaudithook(audit)
"""

TELLING_JOB = """
import json, os, sys
from tools.greeting import TEXT
files = sorted(os.listdir())
print("facts:", json.dumps([TEXT, sys.argv[1:], os.environ["COLOUR"], os.environ["SHAPE"], files]))
print("token:", open(os.environ["RAY_AUTH_TOKEN_PATH"]).read())
sys.exit(3)
"""

NEARBY_JOB = """
import random, time, ray, oncemap
def node():
    time.sleep(0.15)
    return ray.get_runtime_context().get_node_id()
ds = oncemap.concatenate_datasets([oncemap.Dataset.from_dict({"n": [n]}) for n in range(36)])
ds = ds.map(lambda row: {"first": [node(), str(row["n"])]})
ds = oncemap.concatenate_datasets([ds.select([n]) for n in random.Random(0).sample(range(36), 36)])
print("stayed:", sum(ds.map(lambda row: {"stayed": row["first"][0] == node()})["stayed"]))
"""

LIST_RECORDS = """
from ray.job_submission import JobSubmissionClient
print([(job.entrypoint, job.runtime_env, job.metadata) for job in JobSubmissionClient().list_jobs()])
"""


@pytest.mark.timeout(600)
def test_a_cluster_from_up_to_down(shell, tmp_path):
    trace, spy = tmp_path / "trace", tmp_path / "spy"
    spy.mkdir()
    (spy / "sitecustomize.py").write_text(SPY)
    shell.variables["PYTHONPATH"] = str(spy)
    try:
        status = start_cluster(shell, trace)
        state = json.loads(Path(status["folder"], "state.json").read_text())
        with ThreadPoolExecutor() as pool:  # The checks spend much of their time waiting for Ray.
            others = [
                pool.submit(check_privacy_and_refusals, shell, status),
                pool.submit(check_doctor, shell, tmp_path),
                pool.submit(check_jobs, shell, tmp_path / "app", state),
            ]
            check_a_lost_node(shell, tmp_path / "squares", status, state, others)
        check_locality(shell, tmp_path / "nearby")
        family = processes_of(status)
    finally:
        shell.run("cluster", "down")

    assert len(family) > 10 and not [process for process in family if is_alive(process)]
    assert not os.path.exists(status["ray_folder"])
    assert sorted(shell.home.rglob("*")) == [shell.home / ".cache", shell.home / ".cache/oncemap"]
    assert state["token"] not in shell.transcript and state["secret_key"] not in shell.transcript
    contacts = {tuple(line.rsplit(" ", 1)) for line in (spy / "contacts").read_text().splitlines()}
    assert "dashboard.py" in dict(contacts), "The spy did not reach the process that would report usage."
    assert {contact for contact in contacts if contact[1] not in {*LOOPBACK, "localhost"}} == set()
    if IS_TRACED:
        addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace.read_text()))
        assert addresses and addresses <= LOOPBACK


def start_cluster(shell, trace):
    """With TEST_STRACE, the trace gets each address that the first nodes and the S3 server use."""
    tracer = [
        "strace",
        "-DDD",
        "-f",
        "--seccomp-bpf",
        "-qq",
        "--trace=bind,connect,sendto,sendmsg,sendmmsg",
        "--signal=none",
        "-o",
        trace,
    ]
    minio = ["--minio", os.environ["TEST_MINIO"]] if "TEST_MINIO" in os.environ else []
    command = [PROGRAM, "cluster", "up", "--nodes", "3", "--cpus", "1", "--json", *minio]
    # Not pipes, which the tracer would keep open. The user's own credentials must not displace the cluster's.
    with open(trace.with_name("up.out"), "w+") as out, open(trace.with_name("up.err"), "w+") as err:
        variables = shell.variables | {"AWS_ACCESS_KEY_ID": "other", "AWS_SECRET_ACCESS_KEY": "other"}
        code = subprocess.call(tracer * IS_TRACED + command, env=variables, stdout=out, stderr=err)
    printed, errors = Path(out.name).read_text(), Path(err.name).read_text()
    shell.outputs += [printed, errors]
    assert code == 0, errors
    status = json.loads(printed)
    assert {node["name"]: node["state"] for node in status["nodes"]} == dict.fromkeys(NODES, "up")
    return status


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def processes_of(status):
    """Found by their working directory, which is not how the command finds them."""
    folders = (status["folder"], status["ray_folder"])
    return [each for each in psutil.process_iter(["cwd"]) if (each.info["cwd"] or "").startswith(folders)]


def check_privacy_and_refusals(shell, status):
    assert {stat.S_IMODE(os.stat(status[name]).st_mode) for name in ("folder", "ray_folder")} == {0o700}
    listeners = []
    for process in processes_of(status):
        with suppress(psutil.NoSuchProcess):
            listeners += [each.laddr for each in process.net_connections() if each.status == psutil.CONN_LISTEN]
    assert {address.ip for address in listeners} <= LOOPBACK
    for url in (status["jobs_url"], status["ray_address"], status["s3"]["url"]):
        assert int(url.rpartition(":")[2]) in {address.port for address in listeners}

    stranger = {"XDG_CACHE_HOME": "/nonexistent", "RAY_AUTH_TOKEN": "not-the-token"}
    assert "needs another token" in shell.error("jobs", "--address", status["jobs_url"], **stranger)
    assert "has no job 'a/b'" in shell.error("logs", "--follow", "a/b")
    assert "RAY_AUTH_TOKEN_PATH" in shell.run("cluster", "env").stdout
    assert "running already" in shell.error("cluster", "up")
    assert "The workers are: worker1, worker2" in shell.error("cluster", "kill", "head")


def check_jobs(shell, app, state):
    (app / "tools").mkdir(parents=True)
    (app / "tools/greeting.py").write_text("TEXT = 'hello'")
    (app / "tell me.py").write_text(TELLING_JOB)
    (app / "wait.py").write_text("import time\nprint('waiting')\ntime.sleep(200)")
    (app / ".config").mkdir()
    for name in (".env", ".env.local", ".envrc", ".pypirc", ".config/token"):
        (app / name).write_text("PASSWORD=kept-at-home")
    (app / "big.bin").write_text("")

    options = ["--json", "-e", "COLOUR=red=ish", "-e", "SHAPE", "--exclude", "*.bin"]
    telling = shell.start("submit", *options, app / "tell me.py", *AWKWARD_ARGUMENTS, SHAPE="round")
    watched = shell.start("submit", app / "wait.py")
    detached = shell.run("submit", "--no-wait", app / "wait.py").stdout.strip()

    assert "waiting\n" in watched.stdout
    watched.send_signal(signal.SIGINT)
    assert shell.json("stop", detached)["status"] == "stopped"
    assert "is stopped" in shell.finish(watched, 130).stderr

    told = shell.finish(telling, 3)
    job = json.loads(told.stdout)
    facts = json.loads(re.search("^facts: (.*)", told.stderr, re.MULTILINE)[1])
    assert facts == ["hello", AWKWARD_ARGUMENTS, "red=ish", "round", ["tell me.py", "tools", "wait.py"]]
    assert "token: ***" in shell.run("logs", job["id"]).stdout
    listed = {each["id"]: (each["status"], each["exit_code"]) for each in shell.json("jobs")}
    assert listed.pop(job["id"]) == ("failed", 3)
    assert [ending for name, ending in listed.items() if name.startswith("wait-")] == [("stopped", None)] * 2

    # Ray's own client, in a shell that was pointed at the cluster, shows the records as they are.
    records = subprocess.check_output(
        ["sh", "-c", 'eval "$("$0" cluster env)" && "$1" -c "$2"', PROGRAM, sys.executable, LIST_RECORDS],
        env=shell.variables | {"RAY_AUTH_TOKEN": "that-of-another-cluster"},
        text=True,
    )
    assert "red=ish" in records and state["token"] not in records and state["secret_key"] not in records


def check_locality(shell, app):
    app.mkdir()
    (app / "job.py").write_text(NEARBY_JOB)
    # By chance, 12 of the blocks would stay on their node. One that runs out of its own takes those of others.
    assert int(re.search(r"stayed: (\d+)", shell.run("submit", app / "job.py").stdout)[1]) >= 20


def check_doctor(shell, tmp_path):
    # To the command alone, another pyarrow seems to be installed.
    other = tmp_path / "site" / "pyarrow-1.0.dist-info"
    other.mkdir(parents=True)
    (other / "METADATA").write_text("Name: pyarrow\nVersion: 1.0\n")
    findings = shell.json("doctor", "--timeout", 90, exit_code=1, PYTHONPATH=str(other.parent))["findings"]
    healthy = ("cache", "cluster", "nodes", "python", "ray", "oncemap", "shared cache")
    assert {each["check"]: each["level"] for each in findings} == dict.fromkeys(healthy, "ok") | {"pyarrow": "problem"}
    [problem] = [each for each in findings if each["fix"]]
    assert re.fullmatch(r"1\.0 here, but [\d.]+ on head, worker1, worker2\.", problem["detail"])


def check_a_lost_node(shell, folder, status, state, other_checks):
    def kill_node(name):
        for check in other_checks:  # They need every node.
            check.result()
        shell.run("cluster", "kill", name)
        degraded = shell.json("cluster", "status", exit_code=1)
        assert [node["name"] for node in degraded["nodes"] if node["state"] == "down"] == [VICTIM]

    def replace_nodes():
        old = [psutil.Process(node["pid"]) for node in status["nodes"] if node["name"] != VICTIM]
        assert shell.json("cluster", "restart")["state"] == "up"
        assert not any(map(is_alive, old))

    homes = {node["name"]: Path(node["home"]) for node in status["nodes"]}
    s3 = s3fs.S3FileSystem(
        endpoint_url=status["s3"]["url"], key="oncemap", secret=state["secret_key"], use_listings_cache=False
    )
    check_node_loss_and_reuse(
        shell, folder, s3, "oncemap", "127.0.0.1", kill_node=kill_node, replace_nodes=replace_nodes, tier_of=homes.get
    )
    assert not s3.glob("oncemap/cache/doctor*")
