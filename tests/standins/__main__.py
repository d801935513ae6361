"""Runs one provider's stand-in, and a registry, in a network of their own, until the input closes."""

import argparse
import asyncio
import hashlib
import importlib
import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from .core import Service, linux, registry


def compiled_daemon(cache):
    source = Path(__file__).parent / "core/daemon.c"
    program = cache / f"daemon-{hashlib.sha256(source.read_bytes()).hexdigest()[:12]}"
    if not program.exists():
        temporary = program.with_suffix(f".{os.getpid()}")
        subprocess.run(["cc", "-O1", "-Wall", "-o", temporary, source], check=True)
        temporary.rename(program)
    return program


async def machines_with_file(service, path):
    machines = service.live()
    checks = (machine.inside(lambda: os.path.exists(path)) for machine in machines)
    found = await asyncio.gather(*checks, return_exceptions=True)
    return [machine for machine, has in zip(machines, found, strict=True) if has is True]


def write_now(path, text):
    """Writes to a file without blocking, so a FIFO that has no reader raises an error."""
    with open(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "wb") as file:
        file.write(text.encode())


async def handle_command(service, command):
    match command:
        case {"arm": _}:
            service.faults.arm(command)
        case {"set": settings}:
            for name, value in settings.items():
                assert name in ("quota", "page_size", "max_lifetime", "max_stored", "backdate"), name
                setattr(service, name, value)
        case {"reset": True}:
            service.reset()
        case {"kill": id}:
            for machine in [service.machine(id)] if id else service.live():
                await machine.delete(command.get("as", "killed"))
        case {"site": name}:
            return await service.internet.add_site(name)
        case {"publish": folder}:
            return await service.internet.publish(folder)
        case {"cut_streams": True}:
            return service.cut_streams()
        case {"count": path}:
            return len(await machines_with_file(service, path))
        case {"write": path, "text": text}:
            writes = (
                machine.inside(lambda: write_now(path, text)) for machine in await machines_with_file(service, path)
            )
            await asyncio.gather(*writes, return_exceptions=True)
        case {"get": "state"}:
            return service.state()
        case {"get": "requests" | "commands" as log}:
            return getattr(service, log)
        case _:
            raise ValueError(f"no such command: {command}")
    return {}


async def serve(provider, service, replies):
    variables = await importlib.import_module(f"{__package__}.{provider}").start(service)
    print(json.dumps(variables), file=replies, flush=True)
    commands = asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(commands), sys.stdin)
    async for line in commands:
        print(json.dumps(await handle_command(service, json.loads(line)), default=repr), file=replies, flush=True)
    await asyncio.gather(*(machine.delete() for machine in service.live()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("provider")
    parser.add_argument(
        "--cache", type=Path, required=True, help="keeps layers; the registry's storage is `registry` in it"
    )
    parser.add_argument("--registry-port", type=int, default=5000)
    parser.add_argument("--on-disk", type=Path, help="keeps the sandboxes' files in this folder, and not in memory")
    options = parser.parse_args()
    cache = options.cache.resolve()
    # Each stand-in mounts its own file system over this folder.
    scratch = cache / "scratch"
    scratch.mkdir(parents=True, exist_ok=True)
    os.umask(0o022)
    # A shell makes its background jobs ignore these signals, and every sandbox would inherit that.
    for number in (signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    linux.isolate(scratch, options.on_disk)
    tempfile.tempdir = str(scratch)
    replies, sys.stdout = sys.stdout, sys.stderr
    with registry.serve(cache / "registry", options.registry_port, scratch):
        service = Service(cache, scratch, compiled_daemon(cache), on_disk=bool(options.on_disk))
        asyncio.new_event_loop().run_until_complete(serve(options.provider, service, replies))
    # Exit at once, so that asyncio prints no warnings about requests that are still open.
    os._exit(0)


main()
