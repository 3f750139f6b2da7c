"""Uses an installed Forerun as a user would. It needs neither torch nor pytest.

Run it outside the checkout, with the Python that has the wheel. With --serve, it tries the
server too.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.request import Request, urlopen

FORERUN = sys.executable, "-m", "forerun"
OPTIONS = "--model=HuggingFaceTB/SmolLM2-135M-Instruct", "--temperature=0", "--max-tokens=20"
QUESTION = "What is the capital of France?"


def output_of(*arguments, piped=""):
    command = *FORERUN, *arguments, *OPTIONS
    return subprocess.check_output(command, input=piped.encode(), timeout=600).decode()


def generated(*options):
    return json.loads(output_of("generate", QUESTION, "--json", *options))


def served():
    command = *FORERUN, "serve", "--port=0", *OPTIONS
    with subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8") as server:
        try:
            said = ""
            while not (found := re.search(r"http://[\d.:]+", said)):
                line = server.stderr.readline()
                assert line, said
                said += line
            url = found[0]
            assert b"<html" in urlopen(url, timeout=60).read()
            body = json.dumps({"messages": [{"role": "user", "content": QUESTION}]}).encode()
            call = Request(f"{url}/v1/chat/completions", body, {"Content-Type": "application/json"})
            return json.load(urlopen(call, timeout=60))["choices"][0]["message"]["content"]
        finally:
            server.terminate()


def batched():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "answers.jsonl")
        for _ in range(2):  # the second run resumes, and has nothing to add
            output_of("batch", "-", "-o", path, piped=QUESTION)
        (line,) = path.read_bytes().splitlines()
        return json.loads(line)["text"]


plain, drafted = generated("--draft=none"), generated("--draft=lookup", "--draft-tokens=3")
text = plain["text"]
assert "Paris" in text, plain
assert drafted["stats"]["accepted"] > 0, drafted
assert drafted["text"] == text, drafted
assert "Paris" in output_of("chat", piped=f"{QUESTION}\n")
assert "да" in output_of("chat", "--raw", piped="да " * 20 + "да")  # outside cp1252
assert batched() == text
if "--serve" in sys.argv:
    assert served() == text
print(f"passed: {text}")
