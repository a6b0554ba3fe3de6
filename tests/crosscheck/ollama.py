"""Running a Modelfile with Ollama's own server, which gets its own home and stays offline."""

import json
import os
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress
from http.client import HTTPConnection

from tests.crosscheck.servers import wait_until

# Greedy, on one core.
_OPTIONS = {"temperature": 0, "repeat_penalty": 1, "num_thread": 1, "num_ctx": 512}


class Ollama:
    def __init__(self, home, port):
        self._port = port
        self.environment = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_NO_CLOUD": "1"}
        self.environment["OLLAMA_HOST"] = f"127.0.0.1:{port}"

    def ask(self, path, **request):
        connection = HTTPConnection("127.0.0.1", self._port, timeout=120)
        connection.request("POST" if request else "GET", path, json.dumps(request))
        answer = json.load(connection.getresponse())
        assert "error" not in answer, answer
        return answer

    def create(self, modelfile):
        """It is the model from then on. Ollama would look on the web for a file that is missing."""
        [source] = (x for x in modelfile.read_text().splitlines() if x.startswith("FROM "))
        assert (modelfile.parent / source.removeprefix("FROM ").strip('"')).is_file()
        command = ["ollama", "create", "ours", "-f", modelfile]
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-2000:]

    def chat(self, messages, tokens=20, **more):
        options = _OPTIONS | {"num_predict": tokens}
        request = {"messages": messages, "options": options, "stream": False, **more}
        return self.ask("/api/chat", model="ours", **request)

    def next_token(self, text):
        """The text's number of tokens, and the five highest log-probabilities after it.

        It has none if the likeliest token is only a part of a character.
        """
        request = {
            "prompt": text,
            "raw": True,
            "stream": False,
            "logprobs": True,
            "top_logprobs": 5,
        }
        options = _OPTIONS | {"num_predict": 1}
        answer = self.ask("/api/generate", model="ours", options=options, **request)
        likeliest = [x for token in answer.get("logprobs", ()) for x in token["top_logprobs"]]
        return answer["prompt_eval_count"], [token["logprob"] for token in likeliest]

    def prompt(self, messages):
        """Without the BOS, which it adds as a token."""
        answer = self.chat(messages, _debug_render_only=True, truncate=False)
        return answer["_debug_info"]["rendered_template"]


@contextmanager
def ollama_at(home):
    with socket.create_server(("127.0.0.1", 0)) as free:
        server, log = Ollama(home, free.getsockname()[1]), home / "ollama.log"
    options = {"env": server.environment, "start_new_session": True}
    with (
        log.open("wb") as file,
        subprocess.Popen(["ollama", "serve"], stdout=file, stderr=file, **options) as process,
    ):
        try:
            wait_until(lambda: "version" in server.ask("/api/version"), process, log)
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with the runners that it has started
