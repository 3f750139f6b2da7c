"""A real server, on a thread of this process or as a process of its own."""

import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass

import anthropic
import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from forerun.api.llm import LLM, service_of
from forerun.server import listening
from forerun.server.app import make_app


@dataclass
class Served:
    url: str
    llm: LLM | None
    http: httpx.Client
    client: openai.OpenAI
    anthropic: anthropic.Anthropic

    def chat(self, prompt, **fields):
        return self.client.chat.completions.create(model="any", messages=said(prompt), **fields)

    def complete(self, prompt, **fields):
        return self.client.completions.create(model="any", prompt=prompt, **fields)

    def metrics(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return {" ".join([s.name, *s.labels.values()]): s.value for s in samples}


def said(prompt):
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


@contextmanager
def clients_of(url, llm=None):
    with (
        httpx.Client(base_url=url, timeout=120) as http,
        openai.OpenAI(base_url=f"{url}/v1", api_key="sesame", max_retries=0) as client,
        anthropic.Anthropic(base_url=url, api_key="sesame", max_retries=0) as other,
    ):
        yield Served(url, llm, http, client, other)


@contextmanager
def serving(llm, max_queue=256, record=False, **settings):
    """With `record`, the server's `prompts` has the ids of each request that it has run."""
    prompts, service = [], service_of(llm)
    if record:
        submit = service.submit

        def recording(requests):
            prompts.extend(request.prompt for request in requests)
            return submit(requests)

        service.submit = recording
    listener = listening.bind("127.0.0.1", 0)
    listener.listen()
    server = listening.server_for(make_app(llm, "the/model", max_queue, **settings))
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    url = listening.url_of(listener)
    thread.start()
    try:
        with clients_of(url, llm) as served:
            served.prompts = prompts
            yield served
    finally:
        server.should_exit = True
        thread.join(10)


@contextmanager
def serving_command(*arguments, before="", **options):
    """`before` is code for the server's process to run first."""
    code = f"{before}\nfrom forerun.__main__ import run\nrun()"
    command = [sys.executable, "-c", code, "serve", "--port=0", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            url = next(m[0] for line in process.stderr if (m := re.search(r"http://\S+", line)))
            with clients_of(url) as served:
                yield process, served
        finally:
            process.kill()
