"""Running a GGUF file with llama.cpp's own programs."""

import json
import socket
import subprocess
from contextlib import contextmanager
from http.client import HTTPConnection

import numpy as np

from tests.crosscheck.servers import wait_until

PROGRAMS = ("llama-debug", "llama-quantize", "llama-server")
# On one core, and with attention in float32.
_FLAGS = ["-t", "1", "-ngl", "0", "-c", "512", "--no-warmup"]
_FLAGS += ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]


def last_logits(model, text):
    """The text's ids, and the logits that follow them."""
    folder = model.with_name(f"{model.stem}-logits")
    command = ["llama-debug", "-m", model, *_FLAGS, "--no-escape", "-p", text, "--save-logits"]
    done = subprocess.run([*command, "--logits-output-dir", folder], capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    stem = folder / f"llamacpp-{model.stem}"
    return np.fromfile(f"{stem}-tokens.bin", np.int32), np.fromfile(f"{stem}.bin", np.float32)


class Server:
    def __init__(self, port):
        self._port = port

    def ask(self, path, **request):
        connection = HTTPConnection("127.0.0.1", self._port, timeout=120)
        connection.request(
            "POST" if request else "GET", path, json.dumps(request) if request else None
        )
        return json.load(connection.getresponse())

    def encode(self, text):
        """With the BOS, if the file asks for one."""
        return self.ask("/tokenize", content=text, add_special=True)["tokens"]

    def prompt(self, messages):
        return self.ask("/apply-template", messages=messages)["prompt"]

    def chat(self, messages):
        """Its greedy reply, and why that ended."""
        answer = self.ask("/v1/chat/completions", messages=messages, temperature=0, max_tokens=20)
        [choice] = answer["choices"]
        return choice["message"]["content"], choice["finish_reason"]

    def greedy(self, ids, count):
        """The token at which it stops is the last."""
        answer = self.ask(
            "/completion", prompt=ids, n_predict=count, temperature=0, return_tokens=True
        )
        assert "tokens" in answer, answer
        return answer["tokens"]


@contextmanager
def served(model):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log, server = model.with_suffix(".log"), Server(port)
    command = ["llama-server", "-m", model, *_FLAGS, "-np", "1", "--jinja"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    with log.open("wb") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            wait_until(lambda: server.ask("/health").get("status") == "ok", process, log)
            yield server
        finally:
            process.kill()
