"""Fetches or updates a model and its drafter, so that they run offline afterwards."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

from forerun.api.auto_drafts import AutoDrafts, Choice
from forerun.api.drafter_loading import DRAFT_WORDS
from forerun.api.loading import WEIGHTS
from forerun.api.own_drafters import own_drafters, published_dflash
from forerun.api.profiles import place_draft
from forerun.api.siblings import is_sibling
from forerun.api.user_drafters import file_and_name
from forerun.backends.choice import choose_placement
from forerun.backends.placement import Placement
from forerun.backends.source import Source, download_limits
from forerun.common.errors import ForerunError, log
from forerun.common.validation import check_choice
from forerun.drafters.own import only_drafts, require_mtp, require_whole_model
from forerun.formats.dflash import kin_of, refuse_kin
from forerun.formats.gguf_names import is_local, locate_gguf
from forerun.formats.heads import read_head
from forerun.formats.hub import HubName, newest_commit


def pull(
    model: str,
    revision: str | None = None,
    draft: Sequence[str] = ("auto",),
    weights: str = "stored",
) -> list[str]:
    """Returns the names of the draft models and heads that the model has got."""
    check_choice("weights", weights, WEIGHTS)
    with _newest(model, "model", revision) as target:
        require_whole_model(target)
        placement = choose_placement(target, "auto", None, weights, None)
        placement.check(target, weights, "--weights")
        _fetch_rest(target)
    try:
        return [
            name for choice in draft if (name := _pull_draft(target, weights, placement, choice))
        ]
    except ForerunError as error:
        raise ForerunError(f"{model} is ready to run offline, but not its draft: {error}") from None


def _pull_draft(target: Source, weights: str, placement: Placement, choice: str) -> str | None:
    if choice == "auto":
        return _pull_first(target, weights, placement, AutoDrafts.at(placement, weights).of(target))
    if choice == "mtp":
        own = own_drafters(target, False) if placement.device is None else ()
        name = _pull_first(target, weights, placement, (Choice("own", each) for each in own))
        if name is None:
            require_mtp(target)
        return name
    if choice.partition(":")[0] in DRAFT_WORDS or file_and_name(choice):
        return None
    return _pull_named(target, weights, placement, choice)


def _pull_first(
    target: Source, weights: str, placement: Placement, choices: Iterable[Choice]
) -> str | None:
    """Passes over those that cannot be had, as loading does, and fails if that leaves none."""
    errors: list[ForerunError] = []
    for choice in choices:
        name: str | None = choice.option(target)
        if choice.draft is target:
            name = "its own Medusa heads" if choice.kind == "medusa" else "its own MTP layer"
        elif name and (isinstance(choice.draft, str) or choice.kind == "sibling"):
            try:
                name = _pull_named(target, weights, placement, name, choice.kind == "sibling")
            except ForerunError as error:
                if name == published_dflash(target):  # often gated, and no reason to fail
                    log.warning(f"going on without the model's DFlash drafter: {error}")
                else:
                    errors.append(error)
                continue
        if name:
            for passed_over in errors:
                log.warning(f"going on without a better draft: {passed_over}")
            return name
    if errors:
        raise errors[0]
    return None


def _pull_named(
    target: Source, weights: str, placement: Placement, name: str, if_sibling: bool = False
) -> str | None:
    with _newest(name, "draft") as source:
        if if_sibling and not is_sibling(target, source):
            return None
        if only_drafts(source):
            _fetch_weights(source)
        elif not (source.checkpoint and read_head(source.checkpoint, source.config)):
            placed, draft_weights = place_draft(target, weights, placement, source)
            placed.check(source, draft_weights, "--draft-weights")
            _fetch_rest(source)
    return name


@contextlib.contextmanager
def _newest(name: str, option: str, revision: str | None = None) -> Iterator[Source]:
    """Yields the newest version. The name keeps meaning the old one until the new one is whole."""
    if is_local(name) or locate_gguf(name, revision, download_limits(), update=True):
        yield Source.of(name, option, None, revision)
        return
    parsed = HubName.parse(name, revision)
    with newest_commit(parsed) as commit:
        yield Source.of(parsed.repository, option, None, commit)


def _fetch_weights(source: Source) -> None:
    refuse_kin(source.name, kin_of(source.config))
    if source.checkpoint:
        source.checkpoint.weight_files()


def _fetch_rest(source: Source) -> None:
    """Reads all that loading will, which fetches it, and records which files do not exist."""
    source.generation_config()
    if source.tokenizer and source.tokenizer.template:
        _ = source.tokenizer.template.source  # an Ollama model may borrow its family's
    source.tensors()
