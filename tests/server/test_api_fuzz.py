"""Bodies that schemathesis makes from the server's own description, valid and not."""

import subprocess
import sys

import pytest
from serving import serving
from support import SMOL, save_tiny
from transformers import AutoTokenizer

import forerun


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(tmp_path):
    folder = save_tiny(tmp_path / "model", vocab_size=49152, max_position_embeddings=200)
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    options = "--checks=not_a_server_error", "--max-examples=150", "--seed=0", "--mode=all"
    with serving(forerun.load(folder)) as served:
        command = sys.executable, "-m", "schemathesis.cli", "run", f"{served.url}/openapi.json"
        done = subprocess.run([*command, *options], capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-2000:]
        assert served.metrics()["forerun_generated_tokens_total"] > 100
