"""Fits a drafter that was made for a model to it: an MTP layer, Gemma 4's assistant, or DFlash."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from forerun._native import MAX_CHOSEN
from forerun.backends.logits import Ids
from forerun.backends.model import Model
from forerun.backends.native.model import NativeModel
from forerun.backends.source import Source
from forerun.common.errors import ForerunError
from forerun.drafters.assistant import AssistantDrafter
from forerun.drafters.dflash import DFlashDrafter
from forerun.drafters.mtp import MtpDrafter
from forerun.engine.drafter import Drafter
from forerun.formats.config import UnsupportedModelError
from forerun.formats.dflash import is_dflash, kin_among, kin_of, refuse_kin
from forerun.formats.tensors import Tensors
from forerun.models.dflash_config import read_dflash
from forerun.models.dflash_graphs import block_graph, context_graph
from forerun.models.head_graphs import require_match
from forerun.models.options import assistant_config, is_assistant
from forerun.models.own_drafter_graphs import ASSISTANT_OUTPUT, assistant_graph, mtp_graph

_MTP_INPUT = "mtp.fc.weight"


def has_mtp(source: Source) -> bool:
    """Returns whether it has an MTP layer.

    Only the tensors tell, since saving a model with transformers drops them and not its config.
    """
    return source.may_have_mtp and _MTP_INPUT in source.graph_tensors().by_name


def only_drafts(source: Source) -> bool:
    is_part = source.gguf is not None and "blk.0.attn_norm.weight" not in source.gguf.tensors
    config = source.config
    return is_assistant(config) or is_dflash(config) or (is_part and has_mtp(source))


def require_mtp(source: Source) -> None:
    if not source.may_have_mtp:
        raise ForerunError(f"{source.name}'s family has no MTP layer: give --draft auto")
    if not has_mtp(source):
        raise ForerunError(
            f"{source.name} has no MTP layer, since it lacks the tensor {_MTP_INPUT}: use the "
            "publisher's own checkpoint, or a GGUF file with MTP in its name"
        )


def require_whole_model(source: Source) -> None:
    refuse_kin(source.name, kin_of(source.config))
    if only_drafts(source):
        raise ForerunError(f"{source.name} only drafts for another model: give it as --draft")


def own_drafter(source: Source, target: Model, weights: str | None) -> tuple[Drafter, str]:
    """Returns the drafter, and its kind with the type of its weights."""
    refuse_kin(source.name, kin_of(source.config))
    kind = "assistant" if is_assistant(source.config) else "MTP layer"
    kind = "DFlash" if is_dflash(source.config) else kind
    if not isinstance(target, NativeModel):
        raise ForerunError(
            f"{source.name} ({kind}) drafts only for a single model on the native back end"
        )
    drafter = _LOADERS[kind](source, target, weights or "int8")
    return drafter, f"{kind}, {drafter.model.weights}"


def _mtp(source: Source, target: NativeModel, weights: str) -> MtpDrafter:
    require_mtp(source)
    own = source.model_config
    require_match(source.name, "hidden size", own.hidden_size, target.hidden_size)
    if not own.attention:
        source.config.invalid("layer_types", "a list with a layer like the MTP layer")
    graph = mtp_graph(own, target.blueprint.config)
    return MtpDrafter(
        target.drafter_model(graph, source.graph_tensors(), weights), target.vocab_size
    )


def _assistant(source: Source, target: NativeModel, weights: str) -> AssistantDrafter:
    config, layers = source.config, replace(source, config=assistant_config(source.config))
    own, name = layers.model_config, source.name
    require_match(
        name,
        "hidden size",
        config.size("backbone_hidden_size", target.hidden_size),
        target.hidden_size,
    )
    require_match(name, "vocabulary", own.vocab_size, target.vocab_size)
    clusters = None
    if config.flag("use_ordered_embeddings"):
        if own.vocab_size % (count := config.size("num_centroids", 2048)):
            config.invalid("num_centroids", "a divisor of the vocabulary's size")
        clusters = (
            count,
            config.size("centroid_intermediate_top_k", 32, high=min(count, MAX_CHOSEN)),
        )
    graph = assistant_graph(name, own, target.blueprint.config, clusters)  # before the download

    tensors, ids = layers.graph_tensors(), None
    head = own.names.embedding if own.tied else own.names.head
    output = tensors.get(f"{head}.weight", own.vocab_size, own.hidden_size)
    if clusters:
        ids = order = _token_ordering(tensors, own.vocab_size)
        rows = output.rows()
        output = replace(output, read=lambda start, stop: rows[order[start:stop]])
    tensors = Tensors(name, {**tensors.by_name, f"{ASSISTANT_OUTPUT}.weight": output})
    return AssistantDrafter(target.cache_reader(graph, tensors, weights), ids)


def _dflash(source: Source, target: NativeModel, weights: str) -> DFlashDrafter:
    config = read_dflash(source.config, lender := target.blueprint.config)  # before the download
    own = (layers := replace(source, config=config.layers)).model_config
    block = block_graph(own, config.causal, lender)
    context = context_graph(own, len(config.hidden_state_layers))

    tensors = layers.graph_tensors()
    refuse_kin(source.name, kin_among(tensors.by_name))
    copies = (f"{name}.weight" for name in (own.names.embedding, own.names.head))  # the target's
    if unused := tensors.unused([*block.tensor_shapes(), *context.tensor_shapes(), *copies]):
        raise UnsupportedModelError(
            f"{source.name} has the tensor {min(unused)!r:.80}, which Forerun's DFlash lacks"
        )
    model = target.drafter_model(block, tensors, weights, context)
    return DFlashDrafter(model, model.on_same_cache(context), config, target.vocab_size)


def _token_ordering(tensors: Tensors, vocab_size: int) -> Ids:
    stored = tensors.find("masked_embedding.token_ordering")
    if stored and stored.shape == (vocab_size,) and stored.dtype in ("I64", "I32"):
        ids = stored.rows()
        if ids.min() >= 0 and ids.max() < vocab_size:
            return ids.astype(np.int32)
    raise ForerunError(f"{tensors.owner} lacks a token_ordering that lists its vocabulary")


_Loader = Callable[[Source, NativeModel, str], MtpDrafter | AssistantDrafter | DFlashDrafter]
_LOADERS: dict[str, _Loader] = {"MTP layer": _mtp, "assistant": _assistant, "DFlash": _dflash}
