"""The test hub's front: HTTP, the key check, WebSocket frames and network faults."""

import base64
import hashlib
import http.client
import json
import select
import socket
import ssl
import struct
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, urlsplit

from vendor.websocket import ABNF, WebSocketException, frame_buffer

KEY = "sk_ctx_made0up0key0for0the0tests0123456789abcdef"
WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Link:
    """One WebSocket. Only its own thread touches the socket, so that a worker which has stopped
    reading cannot block the hub, and TLS is never used from two threads."""

    def __init__(self, sock, query):
        self.sock, self.query = sock, query
        self.agent = None
        self.closing = self.resetting = False
        self.ended = threading.Event()
        self._outbox = bytearray()
        self._lock = threading.Lock()
        self._bell, self._ringer = socket.socketpair()
        self._ringer.setblocking(False)
        self._frames = frame_buffer(self._recv, skip_utf8_validation=True)
        sock.setblocking(False)

    def send(self, data, opcode=ABNF.OPCODE_BINARY):
        with self._lock:
            if not self.closing:
                self._outbox += ABNF(fin=1, opcode=opcode, mask_value=0, data=data).format()
        self._ring()

    def close(self, code, reason=""):
        self.send(struct.pack("!H", code) + reason.encode(), ABNF.OPCODE_CLOSE)
        self.closing = True

    def reset(self):
        self.resetting = True
        self._ring()

    def messages(self):
        """Yield (opcode, payload), with fragments joined, until the connection ends."""
        parts = []
        with suppress(OSError, WebSocketException):
            while True:
                frame = self._frames.recv_frame()
                if frame.opcode >= ABNF.OPCODE_CLOSE:
                    yield frame.opcode, frame.data
                    continue
                parts.append(frame.data)
                if frame.fin:
                    yield ABNF.OPCODE_BINARY, b"".join(parts)
                    parts = []

    def end(self):
        with suppress(OSError):
            if self.resetting:
                self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            else:
                self._flush()
        for sock in (self.sock, self._bell, self._ringer):
            sock.close()
        self.ended.set()

    def _ring(self):
        with suppress(OSError):
            self._ringer.send(b"!")

    def _flush(self):
        with self._lock, suppress(*WOULD_BLOCK):
            while self._outbox:
                del self._outbox[: self.sock.send(self._outbox[:65536])]

    def _recv(self, size):
        while not self.resetting:
            self._flush()
            with suppress(*WOULD_BLOCK):
                if data := self.sock.recv(size):
                    return data
                break
            readable, _, _ = select.select([self.sock, self._bell], [self.sock] if self._outbox else [], [])
            if self._bell in readable:
                self._bell.recv(4096)
        raise ConnectionError


class Handler(BaseHTTPRequestHandler):
    """One HTTP request; `self.server` is the Gateway."""

    protocol_version = "HTTP/1.1"

    def log_message(self, *args):
        """Requests are recorded in `Gateway.requests` instead."""

    def answer(self):
        gateway, url = self.server, urlsplit(self.path)
        self.close_connection = True
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        with gateway.changed:
            gateway.requests.append((self.command, self.path, self.headers))
            gateway.bodies.append(body)
            gateway.changed.notify_all()
            gateway.changed.wait_for(lambda: not gateway.silent or gateway.closed.is_set())
        if gateway.refuse:
            self.reply(*gateway.refuse)
        elif url.path == "/ws/conductor":
            self.upgrade(dict(parse_qsl(url.query)))
        elif url.path == "/health":
            health = {"status": "healthy", "service": "hub-mcp", "version": "0.0.0-dev"}
            self.reply(200 if gateway.healthy else 503, {"Content-Type": "application/json"}, json.dumps(health))
        elif url.path == "/mcp" and b"cortex_file_notes" in body and gateway.matches is not None:
            self.file_notes(json.loads(body))
        elif url.path == "/mcp" and gateway.mcp:
            self.forward(urlsplit(gateway.mcp).netloc, body)
        elif url.path in gateway.files:
            kind = "text/javascript" if url.path.endswith(".mjs") else "text/plain"
            self.reply(200, {"Content-Type": kind, "Cache-Control": "no-cache"}, gateway.files[url.path])
        else:
            self.reply(404, {}, "Not Found")

    do_GET = do_HEAD = do_POST = do_DELETE = answer

    def reply(self, status, headers, body):
        body = body.encode() if isinstance(body, str) else body
        self.send_response_only(status)
        for name, value in {"Content-Length": len(body), "Connection": "close", **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def file_notes(self, request):
        """The one tool that matches a repository to a project without falling back on the key's."""
        call = request[0] if isinstance(request, list) else request
        project = self.server.matches(call["params"]["arguments"]["repo"])
        text = json.dumps({"projectId": project, "notes": []}, indent=2)
        answer = {"jsonrpc": "2.0", "id": call["id"], "result": {"content": [{"type": "text", "text": text}]}}
        self.reply(200, {"Content-Type": "application/json"}, json.dumps(answer))

    def forward(self, address, body):
        with closing(http.client.HTTPConnection(address, timeout=30)) as upstream:
            upstream.request(self.command, "/mcp", body, dict(self.headers))
            response = upstream.getresponse()
            self.reply(response.status, {"Content-Type": response.headers["Content-Type"]}, response.read())

    def upgrade(self, query):
        gateway = self.server
        key = query.get("apiKey") or self.headers.get("Authorization", "").removeprefix("Bearer ")
        if key != gateway.key:
            return self.reply(401, {}, "Unauthorized")
        if gateway.core_down:
            return self.reply(502, {}, "Bad Gateway")
        if not self.headers["Sec-WebSocket-Key"]:
            return self.reply(400, {}, "Bad Request")
        digest = hashlib.sha1((self.headers["Sec-WebSocket-Key"] + WEBSOCKET_GUID).encode()).digest()
        self.send_response_only(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(digest).decode())
        self.end_headers()
        self.rfile.close()  # it would keep the socket open past a reset
        gateway.relay(Link(self.connection, query))


class Gateway:
    """A subclass supplies `on_open`, `on_frame` and `on_close`, which run with `changed` held.

    Faults, which a test sets and clears at any time:

    silent      nothing is answered, not even a ping or a handshake; frames go to `lost`
    core_down   pings are answered, frames go to `lost`, and a new socket gets 502
    refuse      (status, headers, body), the answer to every request
    healthy     when false, /health answers 503
    """

    def __init__(self, tls=None):
        self.healthy = True
        self.changed = threading.Condition()
        self.closed = threading.Event()
        self.key = KEY
        self.files = {}  # "/conductor/worker.mjs": bytes
        self.mcp = None  # the model stub's URL
        self.matches = lambda repo: "proj-1"  # a repository's project; None for a hub that lacks the tool
        self.requests = []  # (method, path with query, headers)
        self.bodies = []  # of the same requests
        self.lost = []  # payloads that a fault swallowed
        self.pings = 0
        self.silent = self.core_down = False
        self.refuse = None
        self._links = set()
        self._listener = self._tls = None
        if tls:
            self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self._tls.load_cert_chain(*tls)
        # Bound but never listening: no other test gets the port while the hub is down.
        self._reserved = socket.socket()
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reserved.bind(("127.0.0.1", 0))
        self.port = self._reserved.getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self.up()

    def __setattr__(self, name, value):
        super().__setattr__(name, value)
        if name == "silent":  # release the requests that were left waiting
            with self.changed:
                self.changed.notify_all()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def up(self):
        if not self._listener:
            self._listener = socket.create_server(("127.0.0.1", self.port))
            threading.Thread(target=self._accept, args=[self._listener], daemon=True).start()

    def down(self):
        """Refuse connections and reset the open ones. Tasks stay as they are."""
        listener, self._listener = self._listener, None
        if listener:
            listener.shutdown(socket.SHUT_RDWR)  # wakes accept()
            listener.close()
        self.drop()

    def drop(self, agent_id=None):
        """Reset the TCP connection of one agent, or of all."""
        with self.changed:
            links = [link for link in self._links if agent_id in (None, link.query.get("agentId"))]
            for link in links:
                link.reset()
        for link in links:
            link.ended.wait(5)

    def close(self):
        self.closed.set()
        self.down()
        self._reserved.close()
        with self.changed:
            self.changed.notify_all()

    def relay(self, link):
        try:
            with self.changed:
                if not self._listener:  # the hub went down during the handshake
                    return link.reset()
                self._links.add(link)
                self.on_open(link)
                self.changed.notify_all()
            for opcode, data in link.messages():
                with self.changed:
                    self.changed.notify_all()
                    if opcode == ABNF.OPCODE_CLOSE and not self.silent:
                        return link.send(data[:2], ABNF.OPCODE_CLOSE)
                    if opcode == ABNF.OPCODE_PING:
                        self.pings += 1
                        if not self.silent:
                            link.send(data, ABNF.OPCODE_PONG)
                    elif opcode == ABNF.OPCODE_BINARY:
                        if self.silent or self.core_down or link.closing or link.resetting:
                            self.lost.append(data)
                        else:
                            self.on_frame(link, data)
        finally:
            with self.changed:
                self._links.discard(link)
                self.on_close(link)
                self.changed.notify_all()
            link.end()

    def _accept(self, listener):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=listener.accept(), daemon=True).start()

    def _serve(self, sock, address):
        with suppress(OSError), sock:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._tls.wrap_socket(sock, server_side=True) if self._tls else sock as stream:
                Handler(stream, address, self)
