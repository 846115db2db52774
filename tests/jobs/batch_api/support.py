import json

from openai.types import BatchError, Completion
from openai.types.chat import ChatCompletion


def chat(custom_id, text="Hi", **body):
    body = {"messages": [{"role": "user", "content": text}]} | body
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}


def completion(custom_id, prompt="Hi", **body):
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": {"prompt": prompt} | body}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": schema}}


def write_requests(path, lines):
    """Bytes stay as they are."""
    path.write_bytes(
        b"".join((line if isinstance(line, bytes) else json.dumps(line).encode()) + b"\n" for line in lines)
    )


def read_results(text):
    """Each line's custom_id, with its answer or its error in OpenAI's own type."""
    results = []
    for line in map(json.loads, text.splitlines()):
        status, body = line["response"]["status_code"], line["response"]["body"]
        assert (status == 200) == (line["error"] is None)
        if line["error"]:
            assert body["error"]["message"] == line["error"]["message"]
        kind = BatchError if line["error"] else ChatCompletion if body["object"] == "chat.completion" else Completion
        results.append((line["custom_id"], kind.model_validate(line["error"] or body, strict=True)))
    return results
