"""`forerun serve` serves OpenAI's and Anthropic's APIs, and a chat page."""

import ipaddress
import secrets
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from forerun.api.llm import service_of
from forerun.api.loading import DEFAULT_MODEL
from forerun.cli import options
from forerun.cli.arguments import ModelArgument, add_model
from forerun.cli.options import option
from forerun.cli.terminal import note
from forerun.common.errors import ForerunError, require_extra
from forerun.common.textfiles import read_text


@options.with_option_groups
def serve(
    loading: options.Loading,
    request: options.Request,
    name: ModelArgument = None,
    host: Annotated[str, option("The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, option("The port to listen on; 0 is any.", min=0, max=65535)] = 8000,
    api_key: Annotated[
        str | None, option("The key that clients must send.", "KEY", envvar="FORERUN_API_KEY")
    ] = None,
    api_key_file: Annotated[
        Path | None, option("API keys, one per line. Each has a prefix cache of its own.", "FILE")
    ] = None,
    no_api_key: Annotated[
        bool,
        typer.Option("--no-api-key", help="Require no key, even from other machines or sites."),
    ] = False,
    allow_origin: Annotated[
        list[str] | None, option("Let this site's pages call the API. Repeatable.", "URL")
    ] = None,
    max_queue: Annotated[int, option("The most replies that may run or wait.", "N", min=1)] = 256,
) -> None:
    add_model(loading, name)
    require_extra(
        "forerun serve", "server", "fastapi", "uvicorn", "prometheus_client", "llguidance"
    )
    from forerun.server import heap, listening
    from forerun.server.app import make_app

    keys = _keys(api_key, api_key_file)
    if keys and no_api_key:
        raise ForerunError("give an API key or --no-api-key, not both")
    origins = [origin.rstrip("/") for origin in allow_origin or ()]
    with closing(listening.bind(host, port)) as listener:
        heap.use_one_heap()
        llm = options.load_and_announce(loading)
        is_local = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        # Any site can put its page in a sandbox, whose origin is null.
        if not (keys or no_api_key or (is_local and not {"*", "null"} & {*origins})):
            keys = [f"fr-{secrets.token_hex(24)}"]
            note(f"Others can reach this server, so it has made an API key: {keys[0]}", style="")
        app = make_app(llm, loading.get("model", DEFAULT_MODEL), max_queue, keys, origins, request)
        service_of(llm).warm_up()
        listener.listen()
        url = listening.url_of(listener)
        note(f"The page is at {url} and the API at {url}/v1", style="")
        listening.run(app, listener)


def _keys(given: str | None, file: Path | None) -> list[str]:
    keys = {} if given is None else {given: "--api-key"}
    lines = [line.strip() for line in read_text(file).split("\n")] if file else []
    listed = {k: f"line {n} of {file}" for n, k in enumerate(lines, 1) if k and k[0] != "#"}
    if file and not listed:
        raise ForerunError(f"{file} holds no key: put one on each line")
    for key, place in (keys | listed).items():
        if not (key.isascii() and key.split() == [key]):
            raise ForerunError(f"{place} must be one word of ASCII characters")
    return list(keys | listed)
