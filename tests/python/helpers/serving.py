"""A real server as a process, and OpenAI's own description of its answers."""

import functools
import http.client
import json
import re
from contextlib import closing, contextmanager

import jsonschema
import openai
import yaml

from helpers.support import running


class Server:
    def __init__(self, process):
        self.process = process
        line = process.stdout.readline()
        assert line, process.stderr.read()
        started = json.loads(line)
        self.url, self.plan = started["url"], started.get("plan")
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="key", max_retries=0)

    def open(self, path, body=None, **headers):
        """The connection, with the request sent."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=120)
        data = json.dumps(body) if isinstance(body, dict) else body
        headers = {"Authorization": "Bearer key"} | headers
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def ask(self, path, body=None, **headers):
        """The response, with its text."""
        connection = self.open(path, body, **headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        connection.close()
        return response

    def preflight(self, path, origin):
        """As a browser asks before it sends a key and JSON."""
        wanted = "authorization,content-type,x-stainless-os"
        asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": wanted}
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=120)
        connection.request("OPTIONS", path, headers=asks | {"Origin": origin})
        with closing(connection), connection.getresponse() as response:
            if response.status == 200:
                assert response.headers["Access-Control-Allow-Origin"] == origin
                assert response.headers["Access-Control-Allow-Headers"] == wanted
            return response

    def post(self, path, **body):
        response = self.ask(path, body)
        assert response.status == 200, response.text
        if not body.get("stream"):
            return json.loads(response.text)
        *events, done = re.findall(r"data: (.*)\n\n", response.text)
        assert done == "[DONE]"
        return [json.loads(event) for event in events]

    def metric(self, name):
        return float(re.search(rf"^headrace_{name}\S* (\S+)", self.ask("/metrics").text, re.M)[1])


@contextmanager
def serving(model, *flags):
    with running("serve", model, "--port", 0, "--json", *flags) as process:
        yield Server(process)


def _with_nulls(schema):
    """The file says `nullable`, which JSON Schema spells otherwise."""
    if isinstance(schema, list):
        return [_with_nulls(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    plain = {key: _with_nulls(value) for key, value in schema.items()}
    return {"anyOf": [plain, {"type": "null"}]} if schema.get("nullable") is True else plain


@functools.cache
def _components(shared):
    text = (shared / "openai" / "openapi.yaml").read_text()
    return _with_nulls(yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))["components"])


def validate(shared, name, value):
    schema = {"$ref": f"#/components/schemas/{name}", "components": _components(shared)}
    jsonschema.Draft202012Validator(schema).validate(value)
