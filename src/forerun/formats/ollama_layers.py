"""What an Ollama model holds beside its GGUF file."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class OllamaLayers:
    params: Mapping[str, Any]  # the Modelfile's parameters, as the JSON has them
    system: str | None  # the default system message
    template: str | None  # in Go's template language, not in Jinja
    renderer: str | None = None  # names the code of Ollama's that stands in for the template
    draft: Path | None = None  # the GGUF file of a drafter
