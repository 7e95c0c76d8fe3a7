"""Three nodes share a job, one of them dies, and new nodes then find everything in the bucket."""

import json
import socketserver
import threading
import time
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq

NODES = {"head", "worker1", "worker2"}
VICTIM = "worker1"
NUM_FILES, ROWS_PER_FILE = 24, 2
NUM_ROWS = NUM_FILES * ROWS_PER_FILE

JOB = """
import json, sys
from oncemap import load_dataset
from steps import square

ds = load_dataset("parquet", data_files=sys.argv[1], split="train")
print("rows:", json.dumps(ds.map(square, fn_kwargs={"counter": (sys.argv[2], int(sys.argv[3]))}).to_list()))
"""

# It reports over a socket, because files and variables that it used would be inputs of the step.
STEPS = """
import socket
import ray

def square(row, counter):
    here = ray.get_runtime_context().get_node_id()
    [name] = [node["NodeName"] for node in ray.nodes() if node["NodeID"] == here]
    with socket.create_connection(counter) as connection:
        connection.sendall(f"{name} {row['n']}\\n".encode())
        connection.recv(1)
    return {"square": row["n"] ** 2}
"""


class CallCounter(socketserver.ThreadingTCPServer):
    """Notes each call. Until it is released, it holds each node in the first row after its first block."""

    daemon_threads = True

    def __init__(self, host):
        super().__init__((host, 0), None)
        self.calls, self.held, self.released = [], set(), threading.Event()

    def finish_request(self, request, _):
        node, row = request.makefile().readline().split()
        self.calls.append((node, int(row)))
        if sum(caller == node for caller, _ in self.calls) > ROWS_PER_FILE:
            self.held.add(node)
            self.released.wait()
        # Rows must look slow, or the first node would be given all the blocks in one task.
        self.released.wait(0.2)


def wait_until(condition, what, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"Timed out before {what}."
        time.sleep(0.05)


def check_node_loss_and_reuse(shell, folder, s3, bucket, host, *, kill_node, replace_nodes, tier_of):
    """`host` is an address of this process that the nodes can reach."""
    folder.mkdir()
    (folder / "job.py").write_text(JOB)
    (folder / "steps.py").write_text(STEPS)
    for number in range(NUM_FILES):
        rows = range(number * ROWS_PER_FILE, (number + 1) * ROWS_PER_FILE)
        pq.write_table(pa.table({"n": rows}), f"{bucket}/numbers/{number:02}.parquet", filesystem=s3)
    expected = [{"n": n, "square": n * n} for n in range(NUM_ROWS)]

    with CallCounter(host) as counter:
        threading.Thread(target=counter.serve_forever, daemon=True).start()
        command = ("submit", folder / "job.py", f"s3://{bucket}/numbers/*.parquet", *counter.server_address)
        first = shell.start(*command)
        try:
            wait_until(lambda: counter.held == NODES or first.poll() is not None, "every node was at work")
            assert first.poll() is None, first.communicate()
            wait_until(lambda: all(_copies(tier_of(node)) for node in NODES), "every node had stored a block")
            victims_rows = [row for node, row in counter.calls if node == VICTIM]
            kill_node(VICTIM)
            counter.released.set()
            rows = _rows(shell.finish(first))
            assert rows == expected, rows
            repeated = Counter(row for _, row in counter.calls) - Counter(range(NUM_ROWS))
            assert victims_rows[-1] in repeated and repeated <= Counter(victims_rows), counter.calls

            counter.calls.clear()
            replace_nodes()
            assert not any(_copies(tier_of(node)) for node in NODES), "The new nodes have the old ones' copies."
            rows = _rows(shell.run(*command))
            assert rows == expected, rows
            assert counter.calls == [], counter.calls
        finally:
            first.kill()
            counter.released.set()
            counter.shutdown()


def _copies(tier):
    return list(tier.rglob("*.arrow"))


def _rows(done):
    [line] = [line for line in done.stdout.splitlines() if line.startswith("rows: ")]
    return json.loads(line.removeprefix("rows: "))
