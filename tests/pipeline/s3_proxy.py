"""A loopback proxy for the tests' S3 server, which records requests and injects faults."""

from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.pipeline.servers import serve_in_thread


class FaultInjectingProxy(ThreadingHTTPServer):
    """A proxy whose `fault(request, status)` returns a status that replaces the server's, or None."""

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _ProxyHandler)
        self.upstream_port, self.requests, self.failed_paths = upstream_port, [], []
        self.fault = lambda _request, _status: None

    def fail_after_storing(self, suffix, header, error_status=500):
        """Return `error_status` for successful requests with `header` whose path ends in `suffix`."""
        self.fault = lambda request, status: (
            error_status
            if status == 200 and header in request.headers and request.path.endswith(suffix)
            else None
        )


class _ProxyHandler(BaseHTTPRequestHandler):
    def forward_request(self):
        request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        upstream = HTTPConnection("127.0.0.1", self.server.upstream_port)
        upstream.request(self.command, self.path, request_body, dict(self.headers))
        response = upstream.getresponse()
        status, headers, body = response.status, response.getheaders(), response.read()
        upstream.close()
        self.server.requests.append((self.command, self.path))
        if fault := self.server.fault(self, status):
            self.server.failed_paths.append(self.path)
            status, headers, body = fault, [("Content-Length", "0")], b""
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() != "transfer-encoding":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward_request  # noqa: N815 (http.server requires these names)


def start_proxy(port):
    return serve_in_thread(FaultInjectingProxy(port))
