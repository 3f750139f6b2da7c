"""Finds a config's family and the options that it reads, or refuses what we do not implement."""

from forerun.formats import quantisation
from forerun.formats.config import Config, UnsupportedModelError
from forerun.models.families import ASSISTANTS, FAMILIES, MULTIMODAL, Family

_COMMON = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
    "hidden_act",
    "rms_norm_eps",
    "tie_word_embeddings",
)

# Options that would change the arithmetic, with the only value that we implement.
_UNIMPLEMENTED = {
    "add_cross_attention": False,
    "is_encoder_decoder": False,
    "is_causal": True,
    "use_bidirectional_attention": False,
    "rope_interleaved": False,
    "attention_chunk_size": None,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "dual_chunk_attention_config": None,
    "per_layer_config": None,
    "conv_bias": False,
    "dflash_config": None,
}


def text_config(config: Config) -> Config:
    """Returns the config of a multimodal checkpoint's text model, or any other as it is."""
    if not (family := MULTIMODAL.get(str(config.get("model_type")))):
        return config
    if not isinstance(text := config.get("text_config", {}), dict):
        config.invalid("text_config", "an object")
    outer = ("tie_word_embeddings", "quantization_config", "auto_map", "architectures")
    given = {key: config.values[key] for key in outer if config.get(key) is not None}
    defaults = {"model_type": family, "tie_word_embeddings": True}
    return Config(config.owner, {**defaults, **text, **given}, config.implied)


def is_assistant(config: Config) -> bool:
    return str(config.get("model_type")) in ASSISTANTS


def assistant_config(config: Config) -> Config:
    """Returns the config of the layers of Gemma 4's assistant, which have no keys or values."""
    if not isinstance(text := config.get("text_config"), dict):
        config.invalid("text_config", "an object")
    values = {"model_type": ASSISTANTS[config.get("model_type")], **text}
    values["tie_word_embeddings"] = config.flag("tie_word_embeddings", True)
    values["quantization_config"] = config.get("quantization_config")
    values["num_kv_shared_layers"] = text.get("num_hidden_layers")
    implied = {"reads_target_cache": True, "hidden_size_per_layer_input": 0}
    return Config(config.owner, values, {**config.implied, **implied})


def family_of(config: Config) -> Family:
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise UnsupportedModelError(
            f"{config.owner} has the architecture {kind!r:.60}; "
            f"the native back end runs {', '.join(FAMILIES)}"
        )
    for key, implemented in _UNIMPLEMENTED.items():
        allowed = implemented, FAMILIES[kind].harmless.get(key, implemented)
        if key not in FAMILIES[kind].options and config.get(key, implemented) not in allowed:
            config.refuse(key)
    if _has_own_code(config.get("auto_map", {}), FAMILIES[kind]):
        config.refuse("auto_map")
    if "Classification" in str(config.get("architectures")):
        config.refuse("architectures")
    quantisation.require_readable(config)
    return FAMILIES[kind]


def _has_own_code(auto_map: object, family: Family) -> bool:
    if not isinstance(auto_map, dict):
        return True
    classes = (str(name) for role, name in auto_map.items() if role != "AutoTokenizer")
    return any(
        name.rpartition("--")[2].partition(".")[0] not in family.absorbed for name in classes
    )


def options_of(config: Config, family: Family) -> Config:
    """Returns the family's options under their common names, with its defaults filled in."""
    values = config.values
    given = {**values, **{new: values[own] for own, new in family.aliases.items() if own in values}}
    # As in transformers, a family ignores the options of other families.
    known = {key: given[key] for key in (*_COMMON, *family.options) if key in given}
    return Config(config.owner, {**family.options, **known, **family.fixed, **config.implied})
