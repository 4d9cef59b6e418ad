"""A real S3 protocol server on loopback, moto's, which a test can make refuse requests, stall, or go away."""

import contextlib
import dataclasses
import json
import os
import secrets
import select
import socket
import subprocess
import sys
import threading
import urllib.request
from unittest import mock

_CONTROL = "/_control"
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclasses.dataclass
class Bucket:
    """It pickles, so a test on several processes can take it as an argument."""

    endpoint: str
    name: str

    @property
    def url(self):
        return f"s3://{self.name}"

    @property
    def environment(self):
        """Made-up keys, and nothing through which a client could look for others or reach another host."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": "made-up",
            "AWS_SECRET_ACCESS_KEY": "made-up",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1,localhost",
        }

    @contextlib.contextmanager
    def in_use(self):
        """Points this process's `s3://` at the server, and gives s3fs's own view of it."""
        import s3fs

        with mock.patch.dict(os.environ, self.environment):
            if _endpoints[-1:] != [self.endpoint]:  # a client keeps the endpoint that it was made with
                s3fs.S3FileSystem.clear_instance_cache()
                _endpoints.append(self.endpoint)
            yield s3fs.S3FileSystem(use_listings_cache=False)

    def fail(self, how, after_writes=0):
        """Lets so many more writes through. Then it will "refuse" all writes, or "stall" or "hang up" on everything."""
        self._control(how=how, writes_left=after_writes)

    def recover(self):
        self._control(how=None)

    def bytes_served(self):
        return self._control()["served"]

    def _control(self, **changes):
        with _OPENER.open(self.endpoint + _CONTROL, json.dumps(changes).encode(), timeout=30) as answer:
            return json.load(answer)


_endpoints = []


class Server:
    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        environment = os.environ | {"AWS_EC2_METADATA_DISABLED": "true"}
        self._process = subprocess.Popen([sys.executable, "-P", __file__], env=environment, **pipes)
        assert select.select([self._process.stdout], [], [], 120)[0], "the S3 server did not start"
        self.endpoint = f"http://127.0.0.1:{int(self._process.stdout.readline())}"

    def new_bucket(self):
        bucket = Bucket(self.endpoint, f"bucket-{secrets.token_hex(4)}")
        bucket.recover()
        _OPENER.open(urllib.request.Request(f"{self.endpoint}/{bucket.name}", method="PUT"), timeout=60).close()
        return bucket

    def kill(self):
        self._process.kill()
        self._process.communicate(timeout=30)


def _serve():
    import logging

    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    moto, state, one_at_a_time = create_backend_app("s3"), {"how": None, "served": 0}, threading.Lock()

    def application(request, respond):
        def body():
            return request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))

        if request["PATH_INFO"] == _CONTROL:
            state.update(json.loads(body()))
            respond("200 OK", [])
            return [json.dumps(state).encode()]
        is_write = request["REQUEST_METHOD"] not in ("GET", "HEAD")
        with one_at_a_time:  # moto's objects are not safe to read from two threads
            if state["how"] and is_write:
                state["writes_left"] -= 1
            how = state["how"] if state["how"] and state["writes_left"] < 0 else None
            if how is None or (how == "refuse" and not is_write):
                answer = b"".join(moto(request, respond))
                state["served"] += len(answer)
                return [answer]
        if how == "refuse":
            body()
            respond("403 Forbidden", [])
            return [b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"]
        if how == "stall":
            threading.Event().wait(600)
        request["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        raise ConnectionError

    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.port, flush=True)
    sys.stdin.read()  # so that it ends with the tests, however those do


if __name__ == "__main__":
    _serve()
