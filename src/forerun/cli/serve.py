"""`forerun serve`: the OpenAI API, and a page."""

import ipaddress
from contextlib import closing
from typing import Annotated

import typer

from forerun.cli import options
from forerun.cli.terminal import note
from forerun.errors import ForerunError, log, require_extra
from forerun.loading import DEFAULT_MODEL


@options.with_shared_options
def serve(
    loading: options.Given,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None,
        typer.Option(envvar="FORERUN_API_KEY", help="Clients must send it.", metavar="KEY"),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(help="Let this site's pages call the API. Repeatable.", metavar="URL"),
    ] = None,
    max_queue: Annotated[
        int, typer.Option(min=1, help="Replies that may run or wait at once.", metavar="N")
    ] = 256,
) -> None:
    """Serve the OpenAI API, and a page that shows speculation happen."""
    require_extra(
        "forerun serve", "server", "fastapi", "uvicorn", "prometheus_client", "llguidance"
    )
    from forerun.server import listening
    from forerun.server.app import make_app

    if api_key is not None and not (api_key.isascii() and api_key.split() == [api_key]):
        raise ForerunError("--api-key must be one word of ASCII characters")
    origins = [origin.rstrip("/") for origin in allow_origin or ()]
    with closing(listening.bind(host, port)) as listener:
        llm = options.load_and_announce(loading)
        app = make_app(llm, loading.get("model", DEFAULT_MODEL), max_queue, api_key, origins)
        if not (api_key or ipaddress.ip_address(listener.getsockname()[0]).is_loopback):
            log.warning("anybody who can reach this machine can use the server: set --api-key")
        listener.listen()
        url = listening.url_of(listener)
        note(f"The page is at {url} and the API at {url}/v1", style="")
        listening.run(app, listener)
