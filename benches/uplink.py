#!/usr/bin/env python3
"""Run 100 trials of Claude Code against a hosted service's stand-in, from behind a slow uplink.

Usage: benches/uplink.py [--trials N] [--images N] [--mbit N] [--provider NAME] [--real-work N] [--binary PATH]

evalwright runs in a network of its own. Its only way out is a relay that limits and counts every byte that it sends,
to the service, to the registry and to the model. The agent is the real build, which each sandbox unpacks and starts
with `--version`. Since 100 real agents do not fit in memory, its work is then one model call through the gateway.
With `--real-work N`, the real agent does the work, N trials at a time.

The requirements are those in tests/standins/README.md.
"""

import argparse
import contextlib
import ctypes
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fleet
import rig

AGENT = "claude-code"
VERSION = "2.1.358"
MODEL_PORT = 8089
CLONE_NEWNET = 0x40000000
LISTENING = "0A"
SOLUTION = "read -r _ number _ <$EVALWRIGHT_INSTRUCTION; echo $number >/tmp/out"
# This replaces the line that starts the agent. The answer is written only if the model replied.
SMALL_WORK = r"""body='{"model": "claude-sonnet-4-5", "max_tokens": 9, "messages": [{"role": "user", "content": "hi"}]}'
  address=${ANTHROPIC_BASE_URL#*//}; address=${address%%/*}; exec 3<>"/dev/tcp/${address/://}"
  printf 'POST /v1/messages HTTP/1.1\r\nHost: %s\r\nx-api-key: %s\r\n' $address $ANTHROPIC_API_KEY >&3
  printf 'Content-Type: application/json\r\nConnection: close\r\nContent-Length: LENGTH\r\n\r\n%s' "$body" >&3
  [[ $(cat <&3) == *output_tokens* ]] || exit
  """


def in_network(pid: int, make: Callable[[], socket.socket]) -> socket.socket:
    """Make a socket in the network of process `pid`. A thread enters it, so that this one stays where it is."""

    def enter_and_make() -> socket.socket:
        with open(f"/proc/{pid}/ns/net") as network:
            if ctypes.CDLL(None, use_errno=True).setns(network.fileno(), CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "cannot enter a network")
        return make()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(enter_and_make).result()


def listening_ports(pid: int) -> set[int]:
    rows = [line.split() for line in Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:]]
    return {int(row[1].partition(":")[2], 16) for row in rows if row[3] == LISTENING}


class Uplink:
    """Relays loopback ports from one network to another. All connections share one limit on what they send."""

    def __init__(self, near: int, far: int, bytes_per_second: float) -> None:
        self.near, self.far, self.bytes_per_second = near, far, bytes_per_second
        self.sent = 0
        self.free_at = 0.0
        self.lock = threading.Lock()

    def relay(self, port: int) -> None:
        listener = in_network(self.near, lambda: socket.create_server(("127.0.0.1", port), backlog=1024))
        threading.Thread(target=self.accept, args=(listener, port), daemon=True).start()

    def accept(self, listener: socket.socket, port: int) -> None:
        while True:
            client = listener.accept()[0]
            try:
                server = in_network(self.far, lambda: socket.create_connection(("127.0.0.1", port)))
            except OSError:
                client.close()
                continue
            for source, target, is_limited in ((client, server, True), (server, client, False)):
                target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self.copy, args=(source, target, is_limited), daemon=True).start()

    def copy(self, source: socket.socket, target: socket.socket, is_limited: bool) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(32768):
                if is_limited:
                    self.await_sending(len(data))
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_WR)

    def await_sending(self, size: int) -> None:
        with self.lock:
            self.sent += size
            self.free_at = max(self.free_at, time.monotonic()) + size / self.bytes_per_second
            sent_at = self.free_at
        time.sleep(max(0.0, sent_at - time.monotonic()))


@contextlib.contextmanager
def running(*argv: str | Path) -> Iterator[int]:
    """Start a program, wait for its first line, and yield its process id."""
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            assert process.stdout and process.stdout.readline(), f"{argv} did not start"
            yield process.pid
        finally:
            process.kill()


def write_project(folder: Path, image: str, definition: str, options: argparse.Namespace) -> None:
    rig.write_tasks(folder / "tasks", options.trials)
    for number in range(options.trials):
        dockerfile = f"FROM {image}\nENV IMAGE={number % options.images}\n"
        (folder / f"tasks/task-{number}/environment/Dockerfile").write_text(dockerfile)
    if not options.real_work:
        body = SMALL_WORK.split("'")[1]
        work = SMALL_WORK.replace("LENGTH", str(len(body))) + SOLUTION + "\n"
        definition, count = re.subn(r'(?s)exec "\$EVALWRIGHT_PROGRAM.*', lambda _: work, definition)
        assert count == 1, "cannot tell where the agent starts"
    (folder / "agent.yaml").write_text(definition)
    agent = {
        "definition": "agent.yaml",
        "version": VERSION,
        "model": "anthropic/claude-sonnet-4-5",
        "base_url": f"http://127.0.0.1:{MODEL_PORT}",
        "gateway": True,
    }
    # The time limits allow for this machine's two cores being shared by all the sandboxes.
    step = {
        "dataset": "all",
        "agent": "real",
        "sandbox": options.provider,
        "retries": 0,
        "timeouts": {"multiplier": 10},
    }
    pipeline = {"datasets": {"all": {"path": "tasks"}}, "agents": {"real": agent}, "steps": {"main": {"eval": step}}}
    (folder / "evalwright.yaml").write_text(json.dumps({"version": 1, **pipeline}))


def bundle_sizes() -> list[int]:
    """Return the sizes of the packed programs, largest first."""
    return sorted((file.stat().st_size for file in fleet.CACHE.glob("packed/*/bundle.tar.gz")), reverse=True)


def measure(standin: fleet.StandIn, binary: Path, folder: Path, options: argparse.Namespace) -> list[str]:
    """Run the trials, and return a message for each check that failed."""
    model = [sys.executable, "-u", str(rig.REPOSITORY / "tests/e2e/support/scripted_model.py"), f"--port={MODEL_PORT}"]
    with (
        running("nsenter", f"--net=/proc/{standin.pid}/ns/net", *model, f"--command={SOLUTION}"),
        running("unshare", "--net", "sh", "-c", "ip link set lo up && echo && exec sleep infinity") as laptop,
    ):
        uplink = Uplink(laptop, standin.pid, options.mbit * 1e6 / 8)
        for port in listening_ports(standin.pid):
            uplink.relay(port)
        env = {"PATH": os.environ["PATH"], "HOME": str(folder), "EVALWRIGHT_CACHE_DIR": str(fleet.CACHE)}
        env |= {"ANTHROPIC_API_KEY": "sk-for-the-scripted-model", **standin.variables}
        concurrency = f"--n-concurrent={options.real_work or options.trials}"
        argv = ["nsenter", f"--net=/proc/{laptop}/ns/net", str(binary), "run", "--format=json", concurrency]
        start = time.monotonic()
        done = subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True, check=False)
        seconds = time.monotonic() - start
    if done.returncode:
        print(done.stderr[-3000:])
    trials = json.loads(done.stdout)["trials"]
    solved = sum(trial["status"] == "scored" and trial["score"] == 1 for trial in trials)
    agent_size = bundle_sizes()[0]
    state = standin.ask(get="state")
    print(f"{solved} of {options.trials} trials scored 1 in {seconds:.0f} s, on {state['created']} sandboxes")
    print(
        f"sent: {uplink.sent / 1e6:.0f} MB, which is {uplink.sent / agent_size:.2f} of the agent's {agent_size / 1e6:.0f} MB"
    )
    print(
        f"one copy for each trial would take {options.trials * agent_size / uplink.bytes_per_second / 60:.0f} minutes"
    )
    checks = {
        "trials were not scored": solved == options.trials,
        "more than one copy of the agent was sent": uplink.sent < 2 * agent_size,
        "sandboxes were leaked": state["live"] == 0,
        f"the stand-in objects: {state['violations'][:3]}": not state["violations"],
    }
    return [failure for failure, holds in checks.items() if not holds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--images", type=int, default=10, help="how many different images the tasks have")
    parser.add_argument("--mbit", type=float, default=20)
    parser.add_argument("--provider", default="daytona")
    parser.add_argument("--real-work", type=int, metavar="N")
    parser.add_argument("--binary", type=Path, help="instead of a release build")
    options = parser.parse_args()
    binary = rig.given_or_built(options.binary)
    rig.make_image()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        evalwright = ["env", f"EVALWRIGHT_CACHE_DIR={fleet.CACHE}", str(binary)]
        rig.timed([*evalwright, "agents", "install", f"{AGENT}@{VERSION}"], folder)
        if options.provider in fleet.SHIMS:
            rig.timed([*evalwright, "sandboxes", "install", options.provider], folder)
        definition = rig.timed([*evalwright, "agents", "show", AGENT, "--definition"], folder)[1]
        port, image = fleet.push_image(folder)
        write_project(folder, image, definition, options)
        with fleet.stand_in(options.provider, port, folder, on_disk=True) as standin:
            failures = measure(standin, binary, folder, options)
    if failures:
        raise SystemExit("FAILED: " + "; ".join(failures))


if __name__ == "__main__":
    main()
