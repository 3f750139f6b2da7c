"""Speaks as much of llama-server's API as the race uses, and reports times that its flags decide.

The name that it is run by says what it is: `ik` in it for ik_llama.cpp, and any fault.
"""

import json
import math
import os
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

NAME, FLAGS = os.path.basename(sys.argv[0]), " ".join(sys.argv[1:])
SEEN = []
# What a flag does to the speeds of decoding and of prefill, which are 10 and 100 tokens/s without.
EFFECTS = {
    "-rtr": (1.2, 0.5),
    "-fa on": (1, 1.1),
    "-md": (1.5, 1 if "ik" in NAME else 0.9),
    "n_max=3,": (1.25, 1),
    "--spec-draft-n-max 5": (1.1, 1),
    "suffix:n_max=8": (1.2, 1),
    "ngram-simple": (0.9, 1),
    "ngram-map-k": (0.95, 1),
    "--spec-autotune": (0.8, 1),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer({"status": "ok"})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert request["temperature"] == 0
        effects = [effect for flag, effect in EFFECTS.items() if flag in FLAGS]
        decoding, prefill = map(math.prod, zip((10, 100), *effects, strict=True))
        prompt = len(request["prompt"]) - ("caching" in NAME)
        if request["cache_prompt"] and "forgetful" not in NAME and request["prompt"][:-1] in SEEN:
            prompt = 1
        SEEN.append(request["prompt"])
        tokens = max(2, request["n_predict"] // 2)  # shorter than Forerun's replies
        timings = {"prompt_n": prompt, "prompt_ms": 1000 * prompt / prefill}
        timings |= {"predicted_n": tokens, "predicted_ms": 1000 * (tokens - 1) / decoding}
        self.answer({"timings": timings})

    def answer(self, body):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


if FLAGS == "--version":
    print("version: 7 (abc)", file=sys.stderr)
elif FLAGS == "--help":
    print("--port --flash-attn", "--run-time-repack" * ("ik" in NAME))
elif "crashing" in NAME or "ngram-mod" in FLAGS or ("plain" in NAME and "--spec" in FLAGS):
    sys.exit(1)
else:
    host, port = (sys.argv[sys.argv.index(flag) + 1] for flag in ("--host", "--port"))
    HTTPServer((host, int(port)), Handler).serve_forever()
