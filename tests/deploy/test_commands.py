"""The command line, where it needs no cluster."""

import json
import os
import socket
import subprocess

import pytest

from oncemap.deploy.credentials import is_secret_name
from oncemap.deploy.doctor.findings import judge_cluster
from oncemap.deploy.errors import CommandError
from oncemap.deploy.submission import Submission
from oncemap.deploy.target import select_cluster


def test_help_imports_no_ray(shell):
    done = shell.run("--help", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "submit" in done.stdout and "click" in imported and "ray" not in imported


def test_without_a_cluster(shell):
    (shell.home / "job.py").write_text("")
    assert shell.json("cluster", "status", exit_code=1) == {"state": "down", "nodes": []}
    assert shell.json("cluster", "down") == {"state": "down", "existed": False}
    assert "oncemap cluster up" in shell.json("cluster", "env", exit_code=1)["error"]
    assert "oncemap cluster up" in shell.error("submit", "job.py")
    assert shell.json("doctor")["ok"]
    assert os.listdir(shell.home / ".cache/oncemap") == []


def test_a_failed_start_leaves_nothing(shell, tmp_path):
    broken = tmp_path / "minio"
    broken.write_text('#!/bin/sh\necho "no room for $MINIO_ROOT_PASSWORD"; exit 1')
    broken.chmod(0o755)
    assert "The S3 server did not start. Its output ended with:\nno room for ***" in shell.error(
        "cluster", "up", "--minio", broken
    )
    assert os.listdir(shell.home / ".cache/oncemap") == []


def test_down_ends_only_the_processes_of_its_own_cluster(shell):
    folder = shell.home / ".cache/oncemap/cluster"
    folder.mkdir(parents=True)
    ours, theirs = os.urandom(16).hex(), os.urandom(16).hex()
    state = dict.fromkeys(["num_nodes", "cpus_per_node", "ray_port", "jobs_port", "s3_port"], 1)
    state |= {"id": ours, "folder": str(folder), "minio": None, "token": "", "secret_key": ""}
    (folder / "state.json").write_text(json.dumps(state))
    own, other = (
        subprocess.Popen(["sleep", "60"], env={"ONCEMAP_CLUSTER_PART": f"{id}/head"}) for id in (ours, theirs)
    )
    try:
        shell.run("cluster", "down")
        assert (own.poll(), other.poll()) == (-9, None)
        assert not folder.exists()
    finally:
        for process in (own, other):
            process.kill()
            process.wait()


def test_doctor_names_what_is_down(shell):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        variables = {"AWS_ENDPOINT_URL": url, "AWS_ACCESS_KEY_ID": "user", "AWS_SECRET_ACCESS_KEY": "hidden-value"}
        options = ["--address", url.replace("//", "//user:hidden-word@"), "--cache", "s3://team/cache"]
        cache, cluster = shell.json("doctor", *options, exit_code=1, RAY_AUTH_TOKEN="a-token", **variables)["findings"]
    assert (cache["level"], cluster["level"]) == ("problem", "problem") and cache["fix"] and cluster["fix"]
    assert "s3://team/cache" in cache["detail"] and "Could not connect" in cache["detail"]
    assert cluster["detail"] == f"No Jobs API answers at {url}."
    assert "hidden" not in shell.transcript


def test_doctor_tells_nodes_apart():
    def node(name, python="3.11.7", own_cache="/mnt/cache", cache_error=None):
        facts = {"versions": {"python": python}, "own_cache": own_cache, "cache_error": cache_error}
        return {"name": name, "cpus": 1, "facts": facts}

    def judged(*nodes):
        findings = judge_cluster({"cache": "/mnt/cache", "nodes": [node("a"), *nodes]}, {"python": "3.11.7"})
        return [(each.level, each.detail) for each in findings if each.level != "ok"]

    assert judged(node("b")) == []
    assert judged(node("b", python="3.11.9")) == [("warning", "3.11.7 here, but 3.11.9 on b.")]
    assert judged(node("b", python="3.12.7")) == [("problem", "3.11.7 here, but 3.12.7 on b.")]
    assert judged(node("b", cache_error="Gone.")) == [("problem", "b cannot use /mnt/cache: Gone.")]
    assert judged({"name": "b", "cpus": 1, "facts": None}) == [("problem", "No answer from b.")]
    [(level, detail)] = judged(node("b", own_cache=""))
    assert level == "warning" and "unset on b" in detail


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"variables": ["AWS_SECRET_ACCESS_KEY=hidden-value"]}, "looks like a credential"),
        ({"variables": ["HF_TOKEN"]}, "looks like a credential"),
        ({"variables": ["RENAMED=hidden-value"]}, "looks like a credential"),
        ({"variables": ["ONCEMAP_CACHE=s3://user:hidden@team/cache"]}, "looks like a credential"),
        ({"arguments": ["-v", "--login=hidden-value"]}, "Argument 2 of the script holds a credential"),
        ({"variables": ["NO_SUCH_VARIABLE"]}, "has no such variable"),
        ({"variables": ["=1"]}, "takes NAME=VALUE"),
    ],
)
def test_what_a_job_may_not_carry(tmp_path, monkeypatch, given, message):
    monkeypatch.setenv("HF_TOKEN", "hidden-value")
    (tmp_path / "job.py").write_text("")
    with pytest.raises(CommandError, match=message) as raised:
        Submission.of(tmp_path / "job.py", **given)
    assert "hidden" not in str(raised.value)


def test_ordinary_names_are_no_secrets():
    assert not any(map(is_secret_name, ["TOKENIZERS_PARALLELISM", "MAX_TOKENS", "SORT_KEY", "RAY_AUTH_TOKEN_PATH"]))
    assert all(map(is_secret_name, ["PGPASSWORD", "OPENAI_KEY", "AZURE_STORAGE_KEY", "MYSQL_PWD", "SECRET_KEY_BASE"]))


def test_a_script_below_the_uploaded_folder(tmp_path):
    script = tmp_path / "jobs" / "clean.py"
    script.parent.mkdir()
    script.write_text("")
    assert Submission.of(script, folder=tmp_path).entrypoint == "python ./jobs/clean.py"
    with pytest.raises(CommandError, match="must be inside"):
        Submission.of(script, folder=tmp_path / "other")


@pytest.mark.parametrize(
    ("address", "variables", "url"),
    [
        (None, {}, None),
        ("head:80", {"RAY_API_SERVER_ADDRESS": "http://other:1"}, "http://head:80"),
        (None, {"RAY_API_SERVER_ADDRESS": "https://head/ray/", "RAY_ADDRESS": "other:6379"}, "https://head/ray"),
        (None, {"RAY_ADDRESS": "ray://head:10001"}, "http://head:8265"),
        (None, {"RAY_ADDRESS": "[fd00::1]:6379"}, "http://[fd00::1]:8265"),
    ],
)
def test_which_cluster_is_meant(monkeypatch, address, variables, url):
    monkeypatch.delenv("RAY_API_SERVER_ADDRESS", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert select_cluster(address) == url
