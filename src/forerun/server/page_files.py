"""Serves the chat page's files, which need no API key."""

from collections.abc import Callable
from importlib.resources import files
from pathlib import PurePath

from starlette.responses import Response

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
}


def page_routes() -> dict[str, Callable[[], Response]]:
    """Returns an endpoint for the path of each file."""
    page = files("forerun.server") / "page"
    routes = {
        prefix + file.name: _endpoint(file.read_bytes(), media_type)
        for prefix, folder in (("/", page), ("/vendor/", page / "vendor"))
        for file in folder.iterdir()
        if (media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix))
    }
    routes["/"] = routes.pop("/index.html")
    return routes


def _endpoint(content: bytes, media_type: str) -> Callable[[], Response]:
    return lambda: Response(content, media_type=media_type, headers=_HEADERS)
