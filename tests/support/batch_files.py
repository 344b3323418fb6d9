"""OpenAI batch files, written and read."""

import json


def request_line(custom_id, url="/v1/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


def write_lines(path, lines):
    path.write_bytes(b"".join(line.encode(errors="surrogateescape") + b"\n" for line in lines))
    return path


def read_results(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]
