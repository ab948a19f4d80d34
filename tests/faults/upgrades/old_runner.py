"""Plays an older version's runner from its recorded messages. It uses none of today's code for the wire."""

import hmac
import os
import socketserver

import msgpack

from tests.faults.upgrades.recording import loads

# Calls that change nothing, and may come any number of times.
QUESTIONS = ("hello", "ping", "read_log")


def covers(new, old):
    """Whether a runner that knows only the keys of `old` would read the same in `new`."""
    if isinstance(old, dict):
        return isinstance(new, dict) and all(key in new and covers(new[key], old[key]) for key in old)
    if isinstance(old, list):
        return isinstance(new, list) and len(new) == len(old) and all(map(covers, new, old))
    return new == old


class OldRunner(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, lines, token):
        super().__init__(("127.0.0.1", 0), _Conversation)
        self.token, messages = token.encode(), [loads(line) for line in lines]
        results = {message["reply"]: message["result"] for message in messages if "reply" in message}
        calls = [message | {"result": results.get(message["number"])} for message in messages if "call" in message]
        self.hello = [call["result"] for call in calls if call["call"] == "hello"][-1]
        self.logs = {}
        for call in (call for call in calls if call["call"] == "read_log"):
            id, _, offset, _ = call["arguments"]
            self.logs[id] = self.logs.get(id, b"").ljust(offset) + call["result"]
        # The orders that it has yet to get, and what it has yet to say, each once all orders before it have come.
        self.orders = [call for call in calls if call["call"] not in QUESTIONS]
        self.script = [message for message in messages if "reply" not in message]
        self.surprises = []

    def answer(self, call, arguments):
        if call in ("hello", "ping") and not arguments:
            return self.hello if call == "hello" else None
        if call == "read_log" and len(arguments) == 4:
            id, _, offset, size = arguments
            return self.logs[id][offset : offset + size]
        for order in self.orders:
            is_later_epoch = call == "lead" and len(arguments) == 1 and arguments[0] >= order["arguments"][0]
            if order["call"] == call and (is_later_epoch or covers(arguments, order["arguments"])):
                self.orders.remove(order)
                return order["result"]
        self.surprises.append((call, arguments))
        return None

    def news(self):
        while self.script and self.script[0].get("number") not in [order["number"] for order in self.orders]:
            if "call" not in (message := self.script.pop(0)):
                yield message


class _Conversation(socketserver.StreamRequestHandler):
    def handle(self):
        runner, mine = self.server, os.urandom(16)
        self.wfile.write(mine)
        theirs = self.rfile.read(16)
        self.wfile.write(hmac.digest(runner.token, b"\1" + theirs + mine, "sha256"))
        if self.rfile.read(32) != hmac.digest(runner.token, b"\0" + mine + theirs, "sha256"):
            runner.surprises.append("a wrong proof of the token")
            return
        unpacker = msgpack.Unpacker()
        while data := self.rfile.read1():
            unpacker.feed(data)
            for message in unpacker:
                reply = {"result": runner.answer(message["call"], message["arguments"]), "reply": message["number"]}
                self.wfile.write(b"".join(map(msgpack.packb, [reply, *runner.news()])))
