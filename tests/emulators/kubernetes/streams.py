"""The kubelet's end of exec and port-forward, in the WebSocket protocol v4.channel.k8s.io.

The API server passes such a connection through as it is. Each message starts with the number of its channel.
"""

import contextlib
import json
import socket
import subprocess
import threading

from websockets import ConnectionClosed

PROTOCOL = "v4.channel.k8s.io"


def _in_background(function, *arguments):
    def quietly():
        with contextlib.suppress(OSError, ValueError, ConnectionClosed):
            function(*arguments)

    thread = threading.Thread(target=quietly, daemon=True)
    thread.start()
    return thread


def _send_all(websocket, channel, read):
    while data := read(32768):
        websocket.send(bytes([channel]) + data)


def execute(websocket, container, query):
    """As in the real protocol, the client has no way to close the command's input but to hang up."""
    arguments, environment = container.entering(query["command"])
    pipe = subprocess.PIPE
    with subprocess.Popen(arguments, env=environment, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0) as process:

        def feed():
            with process.stdin:
                for message in websocket:
                    with contextlib.suppress(BrokenPipeError, ValueError):
                        process.stdin.write(message[1:])

        websocket.send(b"\1")
        _in_background(feed)
        for thread in [
            _in_background(_send_all, websocket, *stream)
            for stream in ((1, process.stdout.read), (2, process.stderr.read))
        ]:
            thread.join()
        code = process.wait()
    causes = [{"reason": "ExitCode", "message": str(code if code > 0 else 128 - code)}]
    failure = {"status": "Failure", "reason": "NonZeroExitCode", "details": {"causes": causes}}
    websocket.send(b"\3" + json.dumps(failure if code else {"status": "Success"}).encode())


def forward(websocket, container, query):
    port = int(query["port"][0])
    for channel in b"\0", b"\1":
        websocket.send(channel + port.to_bytes(2, "little"))
    try:
        connection = container.dial(port)
    except OSError as error:
        websocket.send(b"\1" + f"error forwarding port {port} to pod: {error}".encode())
        return
    with connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def feed():
            try:
                for message in websocket:
                    connection.sendall(message[1:])
            finally:
                connection.shutdown(socket.SHUT_RDWR)

        _in_background(feed)
        _send_all(websocket, 0, connection.recv)
