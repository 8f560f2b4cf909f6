"""An S3 server on loopback that keeps its objects in memory, and checks signatures."""

import hashlib
import hmac
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote
from xml.sax.saxutils import escape


def signer_of(exchange, body, secrets):
    """The id of the key that signed a request rightly, or None. `secrets` has (secret, token) by id."""
    found = re.fullmatch(
        r"AWS4-HMAC-SHA256 Credential=([^/]+)/(\S+), SignedHeaders=(\S+), Signature=(\w+)",
        exchange.headers.get("Authorization", ""),
    )
    if not found or found[1] not in secrets:
        return None
    key_id, scope, signed, signature = found.groups()
    secret, token = secrets[key_id]
    path, _, query = exchange.path.partition("?")
    pairs = sorted(parse_qsl(query, keep_blank_values=True))
    request = [exchange.command, quote(unquote(path)), "&".join(f"{k}={quote(v, '')}" for k, v in pairs)]
    request += [f"{name}:{exchange.headers[name]}" for name in signed.split(";")]
    request += ["", signed, hashlib.sha256(body).hexdigest()]
    digest = hashlib.sha256("\n".join(request).encode()).hexdigest()
    key = f"AWS4{secret}".encode()
    for part in [*scope.split("/"), f"AWS4-HMAC-SHA256\n{exchange.headers['x-amz-date']}\n{scope}\n{digest}"]:
        key = hmac.digest(key, part.encode(), "sha256")
    return key_id if key.hex() == signature and exchange.headers["x-amz-security-token"] == token else None


def tag_of(content):
    return f'"{hashlib.md5(content).hexdigest()}"'


class _Exchange(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.mock.lock:
            status, reply, *headers = self.server.mock.answer(self, body)
        reply = f"<Error><Code>{reply}</Code></Error>".encode() if isinstance(reply, str) else reply
        self.send_response(status)
        for name, value in [("Content-Length", len(reply)), ("Connection", "close"), *headers]:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class MockS3:
    """A context manager. Every bucket exists, in the path or as BUCKET.localhost."""

    def __init__(self):
        self.objects = {}  # by BUCKET/KEY
        self.modified = {}  # in seconds since the epoch, by BUCKET/KEY
        self.outage = 0  # so many requests get a 503
        self.requests = []  # (method, BUCKET/KEY)
        self.signers = []  # of the requests that were let in
        self.secrets = {"mock-key": ("mock/secret+1", None)}
        self.lock = threading.Lock()

    def __enter__(self):
        self.server = _Server(("127.0.0.1", 0), _Exchange)
        self.server.mock = self
        threading.Thread(target=self.server.serve_forever, args=[0.01], daemon=True).start()
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": "mock-key",
            "AWS_SECRET_ACCESS_KEY": self.secrets["mock-key"][0],
            "no_proxy": "127.0.0.1,localhost",
        }
        return self

    def __exit__(self, *_):
        self.server.shutdown()
        self.server.server_close()

    def answer(self, exchange, body):
        path, _, query = exchange.path.partition("?")
        bucket, is_in_host, _ = exchange.headers["Host"].partition(".localhost")
        name = bucket + unquote(path) if is_in_host else unquote(path[1:])
        self.requests.append((exchange.command, name))
        if self.outage:
            self.outage -= 1
            return 503, "SlowDown"
        if not (signer := signer_of(exchange, body, self.secrets)):
            return 403, "SignatureDoesNotMatch"
        self.signers.append(signer)
        if "list-type" in query:
            return 200, self.listing(name, dict(parse_qsl(query)))
        if query:
            return 400, "NotImplemented"
        if exchange.command == "PUT":
            self.objects[name], self.modified[name] = body, time.time()
            return 200, b"", ("ETag", tag_of(body))
        if exchange.command == "DELETE":
            self.objects.pop(name, None)
            return 204, b""
        if name not in self.objects:
            return 404, "NoSuchKey"
        return 200, self.objects[name], ("ETag", tag_of(self.objects[name]))

    def listing(self, bucket, query):
        start, after = bucket + query.get("prefix", ""), query.get("continuation-token", "")
        names = sorted(name for name in self.objects if name.startswith(start) and name > after)
        text = f"<IsTruncated>{str(len(names) > 1000).lower()}</IsTruncated>"
        for name in names[:1000]:
            modified = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(self.modified.get(name)))
            text += f"<Contents><Key>{escape(name.removeprefix(bucket))}</Key>"
            text += f"<LastModified>{modified}</LastModified><ETag>{tag_of(self.objects[name])}</ETag>"
            text += f"<Size>{len(self.objects[name])}</Size></Contents>"
        if len(names) > 1000:
            text += f"<NextContinuationToken>{escape(names[999])}</NextContinuationToken>"
        return f"<ListBucketResult>{text}</ListBucketResult>".encode()
