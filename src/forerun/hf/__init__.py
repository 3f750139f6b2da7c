"""The plug-in for transformers: `model.generate(custom_generate=forerun.hf.assisted(draft))`."""

from forerun.backends.placement import has_torch_extra
from forerun.common.errors import missing_extra

if not has_torch_extra(transformers=(5, 27)):
    raise missing_extra("forerun.hf", "torch")

from forerun.formats.heads import load_head
from forerun.hf.generation import enable, generate
from forerun.hf.plugin import assisted

__all__ = ["assisted", "enable", "generate", "load_head"]
