"""A loopback web server for a directory, which counts the bytes that it sends and injects faults."""

import gzip
import hashlib
import re
from contextlib import suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from tests.pipeline.servers import serve_in_thread


class WebServer(ThreadingHTTPServer):
    """A server whose `fault(request)` returns an error status, "cut" to truncate the body, or None."""

    def __init__(self, directory):
        super().__init__(("127.0.0.1", 0), _FileHandler)
        self.directory, self.url, self.has_ranges = directory, f"http://127.0.0.1:{self.server_port}", True
        self.sent_sizes, self.requests, self.fault = [], [], lambda _request: None
        self.has_etags = self.is_chunked = False
        self.content_encoding = None  # "gzip" compresses each file, and "label" only sets the header.


class _FileHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        path, fault = self.server.directory / unquote(urlsplit(self.path).path[1:]), self.server.fault(self)
        if isinstance(fault, int) or not path.is_file():
            # The response repeats the signature, as that of S3 does.
            return self.send_error(fault or 404, explain=f"{self.path} {urlsplit(self.path).query}")
        body = path.read_bytes()
        if self.server.content_encoding == "gzip":
            body = gzip.compress(body, mtime=0)
        start, stop = 0, (size := len(body))
        range_match = self.server.has_ranges and re.fullmatch(
            r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")
        )
        if range_match and int(range_match[1]) >= size:
            return self.send_error(416)
        if self.server.is_chunked:
            self.protocol_version = "HTTP/1.1"
        self.send_response(206 if range_match else 200)
        if range_match:
            start, stop = int(range_match[1]), min(int(range_match[2]) + 1, size)
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{size}")
        body = body[start:stop]
        if self.server.is_chunked:
            self.send_header("Transfer-Encoding", "chunked")
            self.send_header("Connection", "close")
            chunks = [*(body[offset : offset + 5000] for offset in range(0, len(body), 5000)), b""]
            body = b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in chunks)
        else:
            self.send_header("Content-Length", stop - start)
        if self.server.content_encoding:
            self.send_header("Content-Encoding", "gzip")
        if self.server.has_etags:
            self.send_header("ETag", f'"{hashlib.sha256(path.read_bytes()).hexdigest()}"')
        self.send_header("Last-Modified", formatdate(path.stat().st_mtime, usegmt=True))
        with suppress(ConnectionError):
            self.end_headers()
            self.server.sent_sizes.append(stop - start)
            self.wfile.write(body[: len(body) // (2 if fault == "cut" else 1)])

    do_HEAD = do_GET  # noqa: N815 (http.server requires this name)

    def log_message(self, *_):
        pass


def serve_directory(directory):
    return serve_in_thread(WebServer(directory))
