"""Builds requests and submits them to the engine, for the library, the server and batches."""

import sys
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from forerun.api.handle import Handle
from forerun.backends.callables import Caller
from forerun.chat import inputs
from forerun.chat.output_parser import OutputParser
from forerun.chat.tools import Toolbox
from forerun.common.errors import ForerunError, MachineError, log
from forerun.engine.events import Event
from forerun.engine.loop import Engine
from forerun.engine.procedure import Work
from forerun.engine.request import Request
from forerun.engine.worker import Worker
from forerun.sampling.accept import CAVEATS
from forerun.sampling.generation_config import Bans, GenerationConfig
from forerun.sampling.grammar import Grammars
from forerun.sampling.options import resolve
from forerun.sampling.response_format import format_of
from forerun.tokenizer.infill import Infill
from forerun.tokenizer.messages import Messages
from forerun.tokenizer.prompts import Prompt, PromptEncoder
from forerun.tokenizer.tokenizer import Tokenizer

_MOST_HELD = 4096  # results that wait for an earlier, slower one
_MOST_COUNTED = 1 << 17
_TAUGHT = (
    "the model's chat template has no form of tool call that Forerun knows, so the system message "
    "teaches it one, which it may follow less well than its own"
)


class Service:
    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer | None,
        generation_config: GenerationConfig,
        caller: Caller | None = None,
    ) -> None:
        model = engine.target.model
        self.engine, self.worker, self.tokenizer = engine, Worker(engine), tokenizer
        self.encoder = PromptEncoder(
            tokenizer, model.vocab_size, model.context_length, longest_context=model.longest_context
        )
        # Clients count tokens to learn whether a text fits, so that goes beyond the context.
        countable = max(2 * model.context_length, _MOST_COUNTED)
        self.counting = replace(self.encoder, context_length=countable, longest_context=0)
        self.generation_config = generation_config
        self._caller = caller or Caller()
        own = [] if tokenizer is None or tokenizer.eos_id is None else [tokenizer.eos_id]
        self._end_tokens = generation_config.end_tokens.union(own)
        self._grammars = tokenizer and Grammars(tokenizer, model.vocab_size, self._end_tokens)
        self._noticed: set[str] = set()

    def request(
        self,
        prompt: Prompt | Infill,
        given: Mapping[str, Any],
        raw: bool = False,
        toolbox: Toolbox | None = None,
    ) -> Request:
        """Builds a request from a prompt and options, and raises for any mistake in them."""
        encoder, config = self.encoder, self.generation_config
        options = resolve(given, config.defaults, encoder.vocab_size)
        self.engine.target.check(options)
        answer = format_of(options.response_format)
        encoded = inputs.encode(encoder, prompt, raw, options, toolbox)
        if options.stop and self.tokenizer is None:
            raise ForerunError("this model has no tokenizer, so use stop_token_ids for stop")
        syntax = inputs.syntax_for(self.tokenizer, answer, toolbox)
        if syntax and encoded.is_begun:
            if not syntax.may_be_text:
                raise ForerunError(
                    "a reply that must be JSON or a call cannot continue the assistant's last "
                    "message: leave that message out, or set continue_final_message to false",
                    "messages",
                )
            syntax = None if syntax.has_header else syntax  # that message is an answer already
        if caveat := CAVEATS.get(options.accept):
            self._notice(f"accept rule {options.accept}", caveat)
        expected, grammar = options.prediction, None
        if syntax:
            if not self._grammars:
                raise ForerunError(f"this model has no tokenizer to follow {syntax.option} with")
            thoughts = inputs.thoughts_after(self.tokenizer, encoded.ids, has_grammar=True)
            grammar = self._grammars.compile(syntax, thoughts)
        length = len(encoded.ids)
        limit = (
            config.limit_after(length) if given.get("max_tokens") is None else options.max_tokens
        )
        ends = self._end_tokens.union(encoded.end_tokens)
        least = limit if options.ignore_eos else options.min_tokens
        bans = replace(config.bans, min_new_tokens=least) if least else config.bans
        ban = partial(bans.apply, sorted(ends), length, limit)
        return Request(
            prompt=encoded.ids,
            options=replace(options, stop=options.stop + encoded.stops, max_tokens=limit),
            end_tokens=ends.union(options.stop_token_ids),
            tokenizer=self.tokenizer,
            continues_prompt=encoded.continues,
            prediction=encoder.encode_text(expected, "the prediction") if expected else [],
            grammar=grammar,
            processors=() if bans == Bans() else (ban,),
            max_cached_tokens=None if options.prompt_logprobs is None else 0,
        )

    def chat(
        self, messages: Messages, given: Mapping[str, Any], toolbox: Toolbox
    ) -> tuple[Request, Callable[[], OutputParser]]:
        """Builds a request that may call tools, and a factory of parsers for its replies."""
        if toolbox.names and self.tokenizer and not self.tokenizer.tool_use.is_own:
            self._notice("tools", _TAUGHT)
        return inputs.with_parser(self.request(messages, given, toolbox=toolbox), toolbox)

    def tokens_of(self, messages: Prompt, given: Mapping[str, Any], toolbox: Toolbox) -> list[int]:
        """Returns the prompt that `chat` would build, even if it does not fit the context."""
        options = resolve(given, {}, self.encoder.vocab_size)
        return inputs.encode(self.counting, messages, False, options, toolbox).ids

    def warm_up(self) -> None:
        """Builds now what the first grammar, or the first message that spells a special token,
        would build while it keeps all other threads waiting."""
        if self.tokenizer:
            with suppress(ForerunError):
                self.tokenizer.encode_plainly("".join(islice(self.tokenizer.hidden.values(), 1)))
                self.request([0], {"response_format": {"type": "json_object"}, "max_tokens": 1})

    def submit(
        self, requests: Iterable[Work] = (), concurrency: int = sys.maxsize, stream: bool = True
    ) -> Handle:
        """Runs requests, `concurrency` at a time. Without `stream`, each gives only its reply."""
        handle = Handle(self.worker, self._caller, concurrency, stream)
        for index, request in enumerate(requests):
            handle.add(index, request)
        return handle

    def run_in_order(
        self, requests: Iterable[Work | ForerunError], concurrency: int, stream: bool = False
    ) -> Generator[list[Event] | ForerunError, None, None]:
        """Yields each request's events or own error, in order. It reads the requests lazily."""
        unread, due = enumerate(requests), 0
        results: dict[int, list[Event] | ForerunError] = {}
        events: defaultdict[int, list[Event]] = defaultdict(list)
        with self.submit(concurrency=concurrency, stream=stream) as handle:
            while True:
                has_room = len(handle.unfinished) < 2 * concurrency and len(results) < _MOST_HELD
                if due in results:
                    yield results.pop(due)
                    due += 1
                elif has_room and (entry := next(unread, None)):
                    if isinstance(entry[1], ForerunError):
                        results[entry[0]] = entry[1]
                    else:
                        handle.add(entry[0], entry[1])
                        handle.start()  # the next request may be slow to arrive
                elif handle.unfinished and (arrived := handle.get()):
                    index, event = arrived
                    if isinstance(event, Event):
                        events[index].append(event)
                        if event.reply:
                            results[index] = events.pop(index)
                    elif isinstance(event, ForerunError) and not isinstance(event, MachineError):
                        events.pop(index, None)
                        results[index] = event
                    else:
                        raise event  # not its request's fault: a retry may pass
                else:
                    return

    def _notice(self, subject: str, text: str) -> None:
        if subject not in self._noticed:
            self._noticed.add(subject)
            log.warning(f"{subject}: {text}")
