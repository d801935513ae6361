"""The state of one hosted service, independent of its API."""

import contextlib
import dataclasses
import secrets
import time

from .builder import Images
from .errors import Forbidden, LifetimeTooLong, NotFound, QuotaFull, RateLimited, Unavailable
from .faults import NAMES, Faults, Tokens
from .files import Files
from .machine import Machine
from .network import Allowlist, Internet


class Service:
    key = "standin-key-0123456789abcdef"

    def __init__(self, cache, scratch, daemon, on_disk):
        self.on_disk = on_disk
        self.cache, self.scratch, self.daemon = cache, scratch, daemon
        self.empty, self.mount_point = scratch / "empty", scratch / "mount"
        self.empty.mkdir()
        self.mount_point.mkdir()
        self.machines, self.images, self.tokens, self.violations = {}, Images(self), Tokens(), []
        self.files, self.internet, self._streams = Files(scratch / "files"), Internet(), []
        self._collections = {}
        self.reset()

    def reset(self):
        self.faults, self.requests, self.commands, self.limits = Faults(), [], [], []
        self.quota = self.page_size = self.max_lifetime = self.max_stored = None
        self.backdate = 0
        counters = "created most_at_once builds quota_refusals later_pages streams bytes_received"
        self.counts = dict.fromkeys(counters.split(), 0)
        self.internet.visits.clear()
        self.tokens.refused = 0

    async def create(self, image, *, id=None, env=None, lifetime=None, image_env=False, entrypoint=False, **rest):
        self.check_lifetime(lifetime)
        live = len(self.live())
        if self.quota is not None and live >= self.quota:
            self.counts["quota_refusals"] += 1
            raise QuotaFull(f"the limit of {self.quota} concurrent sandboxes is reached")
        env = {**(image.env if image_env else {}), **(env or {})}
        machine = Machine(self, image, id=id or f"sb-{secrets.token_hex(8)}", env=env, **rest)
        self.machines[machine.id] = machine
        self.counts["created"] += 1
        self.counts["most_at_once"] = max(self.counts["most_at_once"], live + 1)
        # Files on disk stay until the stand-in's folder is removed.
        await machine.boot(keep_in=self.files.new_folder() if self.on_disk else None)
        machine.renew(lifetime)
        if entrypoint and image.entrypoint:
            await machine.start(image.entrypoint + image.cmd, env=image.env, cwd=image.workdir, user=image.user)
        return machine

    def now(self):
        """Returns the time with which to date a stored thing."""
        return time.time() - self.backdate

    def collection(self, name):
        """Returns a dict for the things of one kind that the service stores. The state lists each value's `"name"`."""
        return self._collections.setdefault(name, {})

    def check_lifetime(self, seconds):
        if None not in (seconds, self.max_lifetime) and seconds > self.max_lifetime:
            raise LifetimeTooLong(seconds, self.max_lifetime)

    @contextlib.contextmanager
    def open_stream(self, cut):
        """Marks a two-way stream as open. `cut()` must break its connection, and is called by `cut_streams`."""
        self._streams.append(cut)
        self.counts["streams"] += 1
        try:
            yield
        finally:
            self._streams.remove(cut)

    def cut_streams(self):
        cuts = list(self._streams)
        for cut in cuts:
            cut()
        return len(cuts)

    def live(self):
        return [machine for machine in self.machines.values() if not machine.ended]

    def machine(self, id):
        if id not in self.machines:
            raise NotFound(f"there is no sandbox {id}")
        self.machines[id].check()
        return self.machines[id]

    def page(self, items, cursor=None, limit=None):
        """Returns a page of `items` and the next cursor. A cursor is an offset, as text."""
        start = int(cursor or 0)
        end = start + min(int(limit or 100), self.page_size or 1 << 30)
        self.counts["later_pages"] += start > 0
        return items[start:end], str(end) if end < len(items) else None

    def violation(self, text):
        self.violations.append(text)

    def admit(self, kind, method, path, **rest):
        """Logs a request, and returns the name of the fault to inject into its reply, if any."""
        fault = self.fault_for({"kind": kind, "method": method, "path": path, **rest})
        return fault and fault["arm"]

    def fault_for(self, request):
        self.requests.append(request)
        route = f"{request['method']} {request['path']}"
        for limit in self.limits:
            if limit["route"] == route and limit["waited"] is None:
                limit["waited"] = time.monotonic() - limit["at"]
        names = [name for name in NAMES if name != "truncate" and (name != "expire_token" or self.tokens.valid)]
        fault = self.faults.take(
            names, request["kind"], lambda: f"{request['path']} {request.get('query')} {request.get('body')}"
        )
        match fault and fault["arm"]:
            case "rate_limit":
                seconds = fault.get("seconds", 1)
                self.limits.append({"route": route, "at": time.monotonic(), "asked": seconds, "waited": None})
                raise RateLimited(seconds)
            case "server_error":
                raise Unavailable("the service is unavailable")
            case "forbid":
                raise Forbidden(fault.get("message", "the key lacks a permission"))
            case "expire_token":
                self.tokens.valid.clear()
                return None
        return fault

    def state(self):
        def show(network):
            return dataclasses.asdict(network) if isinstance(network, Allowlist) else network

        def describe(machine):
            lifetime = machine.expires_at and round(machine.expires_at - machine.created_at)
            shown = {name: getattr(machine, name) for name in ("id", "name", "labels", "ended", "lifetimes")}
            shown |= {"network": show(machine.network), "networks": [show(each) for each in machine.networks]}
            return {**shown, "lifetime": lifetime}

        return {
            **self.counts,
            "live": len(self.live()),
            "sandboxes": [describe(machine) for machine in self.machines.values()],
            "open_streams": len(self._streams),
            "stored": {kind: [it["name"] for it in items.values()] for kind, items in self._collections.items()},
            "visits": self.internet.visits,
            "faults": self.faults.armed,
            "rate_limits": self.limits,
            "tokens_issued": self.tokens.issued,
            "tokens_refused": self.tokens.refused,
            "violations": self.violations,
        }
