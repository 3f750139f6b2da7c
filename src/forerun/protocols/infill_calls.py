"""Translates llama.cpp's `/infill`, which editors use for fill-in-the-middle."""

import re
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from forerun.engine.detokenizer import StopStrings
from forerun.engine.events import Event, Reply
from forerun.engine.procedure import Work
from forerun.protocols.bodies import FAIL_FAST, Json, Loose, OpenAiBody, overriding
from forerun.protocols.call import Call, data_event, details_of
from forerun.protocols.errors import ApiError
from forerun.tokenizer.infill import Infill


class ExtraFile(Loose):
    filename: str = "other"
    text: str


class InfillBody(OpenAiBody):
    input_prefix: str = ""
    input_suffix: str = ""
    input_extra: Annotated[list[ExtraFile], FAIL_FAST] | None = None
    prompt: str = ""
    n_predict: Annotated[int, Field(lt=2**31)] | None = None
    n_indent: Annotated[int, Field(ge=0, le=1024)] = 0
    t_max_predict_ms: float = 0

    # These change nothing here.
    id_slot: Any = None
    response_fields: Any = None
    samplers: Any = None
    t_max_prompt_ms: Any = None


class _Outdent:
    """Passes text on, up to a line that is indented less than `least`."""

    def __init__(self, least: int) -> None:
        self.stopped, self._held = False, ""
        self._line = re.compile(rf"\n[ \t]{{0,{least - 1}}}(\S|\Z)" if least else "(?!)")

    def push(self, new: str, last: bool = False) -> str:
        text, self._held = "" if self.stopped else self._held + new, ""
        if (found := self._line.search(text)) and (found[1] or not last):
            self.stopped, self._held = bool(found[1]), found[0]
            return text[: found.start()]
        return text


class InfillCall(Call[InfillBody]):
    schema = InfillBody
    _reply: Reply

    def requests(self, key_number: int | None) -> list[Work]:
        body = self._body
        own = body.options() | {"cache_salt": body.scope(key_number)}
        own |= {"max_tokens": body.n_predict} if (body.n_predict or 0) > 0 else {}
        own |= {"seed": None} if body.seed == -1 else {}
        files = [(file.filename, file.text) for file in body.input_extra or ()]
        infill = Infill(body.input_prefix, body.input_suffix, files, body.prompt)
        request = self._service.request(infill, overriding(self._defaults, own))
        # The stop strings are met here, which tells which one it was.
        stops = request.options.stop
        self._stops, self._outdent, self._parts = StopStrings(stops), _Outdent(body.n_indent), [""]
        options = replace(request.options, stop=())
        request = replace(request, options=options, make_stop_rule=lambda: self._stop_rule(stops))
        return [body.caching(request.only_read() if body.n_predict == 0 else request)]

    def _stop_rule(self, stops: tuple[str, ...]) -> Callable[[int, str], bool]:
        strings, outdent = StopStrings(stops), _Outdent(self._body.n_indent)
        patience_s, started = self._body.t_max_predict_ms / 1000, None

        def stops_at(token: int, text: str) -> bool:
            nonlocal started
            started = started or time.monotonic()
            outdent.push(strings.push(text))
            is_late = "\n" in text and 0 < patience_s < time.monotonic() - started
            return strings.stopped or outdent.stopped or is_late

        return stops_at

    def take(self, index: int, event: Event) -> str:
        text = self._stops.push(event.text) + (self._stops.finish() if event.reply else "")
        self._parts.append(text := self._outdent.push(text, last=bool(event.reply)))
        if event.reply:
            self._reply = event.reply
        chunk = {"content": text, "tokens": event.token_ids, "stop": False}
        return data_event(chunk) if self.stream else ""

    def closing(self) -> str:
        return data_event(self.whole() | {"content": ""})

    def failure(self, error: ApiError) -> str:
        return data_event(error.body)

    def whole(self) -> Json:
        stats, word = self._reply.stats, self._stops.found
        is_cut = self._reply.finish_reason != "stop" or self._outdent.stopped
        read = stats.prompt_tokens - stats.cached_tokens
        return {
            "content": "".join(self._parts),
            "model": self._model,
            "stop": True,
            "stop_type": "word" if word else "limit" if is_cut else "eos",
            "stopping_word": word or "",
            "truncated": False,
            "tokens_evaluated": stats.prompt_tokens,
            "tokens_cached": stats.cached_tokens,
            "tokens_predicted": stats.tokens,
            "timings": {"cache_n": stats.cached_tokens}
            | _timings("prompt", read, stats.first_token_s)
            | _timings("predicted", stats.tokens, stats.decode_s),
            "forerun": details_of(self._reply),
        }


def _timings(name: str, tokens: int, seconds: float) -> Json:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 * seconds / max(tokens, 1),
        f"{name}_per_second": tokens / seconds if seconds else 0.0,
    }
