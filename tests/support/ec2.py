"""moto's EC2 on loopback, behind a proxy that adds what moto lacks.

That is errors, in the form of EC2's Query API; client tokens, which hold within one subnet;
listings that are late; and requests for spot instances.
"""

import http.client
import re
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

import boto3

from tests.support.tools import environment, until

CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": "/dev/null",
    "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
    "NO_PROXY": "127.0.0.1",
}
_ERROR = (
    '<?xml version="1.0" encoding="UTF-8"?>\n<Response><Errors><Error><Code>{}</Code>'
    "<Message>{}</Message></Error></Errors><RequestID>0</RequestID></Response>"
)
_SPOT = (
    "<item><spotInstanceRequestId>{}</spotInstanceRequestId><status><code>{}</code></status></item>"
)


class Ec2:
    def __enter__(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self._moto = subprocess.Popen(
            [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self._port)],
            env=environment(**CREDENTIALS),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        self._proxy = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._proxy.ec2 = self
        threading.Thread(target=self._proxy.serve_forever, daemon=True).start()
        self.endpoint = f"http://127.0.0.1:{self._proxy.server_port}"
        self.client = boto3.client(
            "ec2",
            "us-east-1",
            endpoint_url=f"http://127.0.0.1:{self._port}",
            aws_access_key_id="dummy",
            aws_secret_access_key="dummy",
        )
        until(lambda: self._moto.poll() is not None or _listens(self._port))
        self.image = self.client.describe_images(Owners=["amazon"])["Images"][0]["ImageId"]
        self.subnets = [each["SubnetId"] for each in self.client.describe_subnets()["Subnets"][:2]]
        self.reset()
        return self

    def __exit__(self, *_):
        self._proxy.shutdown()
        self._proxy.server_close()
        self.client.close()
        self._moto.kill()
        self._moto.wait()

    def reset(self):
        if ids := [each["InstanceId"] for each in self.instances()]:
            self.client.terminate_instances(InstanceIds=ids)
        self.requests, self._tokens, self.spot = [], {}, {}  # The last: codes, by instance.
        self.fails = lambda request: None  # A status, a code and a message.
        self.lists_nothing = self.hangs_up = False

    def instances(self):
        alive = [{"Name": "instance-state-name", "Values": ["pending", "running"]}]
        found = self.client.describe_instances(Filters=alive)["Reservations"]
        return [each for reservation in found for each in reservation["Instances"]]

    def made(self, action):
        return [each for each in self.requests if each["Action"] == action]

    def answer(self, headers, body):
        self.requests.append(request := dict(parse_qsl(body.decode())))
        action, token = request["Action"], (request.get("ClientToken"), request.get("SubnetId"))
        error = self.fails(request)
        if token in self._tokens and not error:
            if self._tokens[token][0] == request:
                return 200, self._tokens[token][1]
            error = (
                400,
                "IdempotentParameterMismatch",
                "Arguments on this request are inconsistent",
            )
        if error:
            return error[0], _ERROR.format(*error[1:])
        if action == "DescribeInstances" and self.lists_nothing:
            return 200, "<DescribeInstancesResponse><reservationSet/></DescribeInstancesResponse>"
        if action == "DescribeSpotInstanceRequests":
            items = (
                _SPOT.format(f"sir-{id}", code)
                for id, code in self.spot.items()
                if f"sir-{id}" in request.values()
            )
            return 200, f"<R><spotInstanceRequestSet>{''.join(items)}</spotInstanceRequestSet></R>"
        status, text = self._forward(headers, body)
        if action == "RunInstances" and status == 200:
            self._tokens[token] = (request, text)
            if request.get("InstanceMarketOptions.MarketType") == "spot":
                self.spot[re.search("<instanceId>(.*?)<", text)[1]] = "fulfilled"
        for id in self.spot if action == "DescribeInstances" else ():
            named = f"<instanceId>{id}</instanceId>"
            text = text.replace(
                named, f"{named}<spotInstanceRequestId>sir-{id}</spotInstanceRequestId>"
            )
        return status, text

    def _forward(self, headers, body):
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=60)
        try:
            connection.request("POST", "/", body, dict(headers))
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        ec2 = self.server.ec2
        status, text = ec2.answer(
            self.headers, self.rfile.read(int(self.headers["Content-Length"]))
        )
        if not ec2.hangs_up:
            self.send_response(status)
            self.send_header("Content-Length", str(len(text.encode())))
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass
