"""Stand-ins for a server and for `vllm bench serve`, which start at once. tests/real_trainers/ has the real ones.

python toy_server.py serve PORT | python toy_server.py drive ARGUMENTS...
"""

import argparse
import json
import os
import sys
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path


class Models(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path == "/v1/models" else 404)
        self.end_headers()
        self.wfile.write(b'{"data": [{"id": "a $(toy)"}]}')


def drive():
    """A first token takes 0.1 s, and each further one 0.01 s. ANSWER changes every tenth answer."""
    parser = argparse.ArgumentParser()
    for name in ("base-url", "dataset-path", "result-dir", "result-filename", "served-model-name"):
        parser.add_argument(f"--{name}", required=True)
    given = parser.parse_known_args()[0]
    assert json.load(urllib.request.urlopen(f"{given.base_url}/v1/models"))["data"][0]["id"] == given.served_model_name
    answers = []
    for number, line in enumerate(Path(given.dataset_path).read_text().splitlines()):
        sent, tokens = (json.loads(line)[key] for key in ("timestamp", "output_length"))
        answer = {"start_times": sent, "ttfts": 0.1, "latencies": 0.09 + tokens / 100, "output_lens": tokens}
        answers.append(
            answer | {"itls": [], "errors": ""} | json.loads(os.getenv("ANSWER", "{}") if number % 10 == 9 else "{}")
        )
    columns = {key: [answer[key] for answer in answers] for key in answers[0]}
    Path(given.result_dir, given.result_filename).write_text(json.dumps(columns))


if __name__ == "__main__":
    drive() if sys.argv[1] == "drive" else HTTPServer(("127.0.0.1", int(sys.argv[2])), Models).serve_forever()
