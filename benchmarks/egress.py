"""What the egress proxy costs, beside the same client talking straight to the same server."""

import json
import socket
import socketserver
import subprocess
import sys
import threading

from benchmarks.report import Report
from harness import Server

CONNECT, RATE = "new connection and one byte each way, ms", "1 GB over one connection, MB/s"
CLIENT = """
import json, os, socket, sys, time, urllib.parse
port = int(sys.argv[1])
proxy = urllib.parse.urlsplit(os.environ.get("BENCH_DIRECT") or os.environ["https_proxy"])
def connect():
    link = socket.create_connection((proxy.hostname, proxy.port))
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if proxy.scheme == "http":
        link.sendall(f"CONNECT 127.0.0.2:{port} HTTP/1.1\\r\\nHost: 127.0.0.2:{port}\\r\\n\\r\\n".encode())
        assert b" 200 " in link.recv(4096)
    return link
times = []
for _ in range(200):
    start = time.perf_counter()
    with connect() as link:
        link.sendall(b"p"); assert link.recv(1) == b"p"
        times.append((time.perf_counter() - start) * 1000)
    time.sleep(0.002)
buffer, total, start = bytearray(1 << 20), 0, time.perf_counter()
with connect() as link:
    link.sendall(b"b")
    while size := link.recv_into(buffer): total += size
assert total == 10**9
print(json.dumps([times, 1000 / (time.perf_counter() - start)]))
"""


class Origin(socketserver.BaseRequestHandler):
    request: socket.socket

    def handle(self) -> None:
        bulk = self.request.recv(1) == b"b"
        for piece in [bytes(1_000_000)] * 1000 if bulk else [b"p"]:
            self.request.sendall(piece)


def run(report: Report) -> None:
    with (
        socketserver.TCPServer(("127.0.0.2", 0), Origin) as origin,
        Server({"network": {"open_ranges": ["127.0.0.2/32"]}}) as server,
    ):
        threading.Thread(target=origin.serve_forever, daemon=True).start()
        port = str(origin.server_address[1])
        box = server.client().create(allow=["127.0.0.2/32"])
        direct = {"BENCH_DIRECT": f"tcp://127.0.0.2:{port}"}
        for _ in range(3):
            inside = box.exec(["python3", "-c", CLIENT, port])
            assert inside.exit_code == 0, inside
            outside = subprocess.check_output([sys.executable, "-c", CLIENT, port], env=direct)
            for subject, output in (("through the proxy", inside.stdout), ("direct", outside)):
                times, rate = json.loads(output)
                report.add(CONNECT, subject, *times)
                report.add(RATE, subject, rate)
        origin.shutdown()
    added = report.median(CONNECT, "through the proxy") - report.median(CONNECT, "direct")
    report.at_most("the proxy adds to a new connection", added, 3, "ms")
    report.at_least("the proxy carries", report.median(RATE, "through the proxy"), 300, "MB/s")
