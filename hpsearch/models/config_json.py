"""Reads the values of a Hugging Face config.json, and validates each one."""

import json
import math
from dataclasses import dataclass, replace
from typing import Any

from hpsearch.core.errors import InputError
from hpsearch.core.limits import MOST_LAYERS
from hpsearch.core.model import LONGEST_DEFAULT_SEQUENCE
from hpsearch.models.blocks import RopeScaling
from hpsearch.models.pattern import Pattern

# Like the limits on the command line, these are far above any real use.
WIDEST, LARGEST = 2**20, 2**24
_FLAGS = {"true": True, "false": False, "1": True, "0": False}
_NOT_OF_SCALING = ("rope_type", "type", "rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
_SCALING_NUMBERS = ("factor", "low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow", "attention_factor")
_ACTIVATIONS = ("relu", "relu2", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "quick_gelu", "silu", "swish")


@dataclass(frozen=True)
class ConfigJson:
    """A config.json. Callers pass each method the default that transformers has for the key."""

    values: dict[str, Any]
    origin: str  # names the file in messages

    def section(self, key: str) -> "ConfigJson":
        """A nested section, which is empty if the key is absent."""
        if not isinstance(values := self.values.get(key) or {}, dict):
            raise self.refusal(key, 'it must be an object, as in {"key": value}')
        return ConfigJson(values, f"{self.origin}, in its {key}")

    def with_defaults(self, **defaults: object) -> "ConfigJson":
        return replace(self, values=defaults | self.values)

    def without(self, *keys: str) -> "ConfigJson":
        return replace(self, values={key: value for key, value in self.values.items() if key not in keys})

    @staticmethod
    def as_text(**values: object) -> str:
        return json.dumps(values, sort_keys=True)

    def longest(self, default: int) -> int:
        return self.whole("max_position_embeddings", default, most=2**30)

    def sizes(
        self,
        *,
        layers: str = "num_hidden_layers",
        hidden: str = "hidden_size",
        heads: str = "num_attention_heads",
        ffn: int,
        longest: int,
        tied: bool,
    ) -> dict[str, Any]:
        """Reads the fields that every shape has. `layers`, `hidden` and `heads` name keys that must be present."""
        num_heads = self.required(heads, WIDEST)
        return {
            "num_layers": self.required(layers, MOST_LAYERS),
            "hidden_size": self.required(hidden, WIDEST),
            "ffn_hidden_size": ffn,
            "num_heads": num_heads,
            "num_kv_heads": num_heads,
            "vocab_size": self.required("vocab_size"),
            "seq_length": min(longest, LONGEST_DEFAULT_SEQUENCE),
            "tied_embeddings": self.flag("tie_word_embeddings", tied),
        }

    def required(self, key: str, most: int = LARGEST) -> int:
        value = self.optional(key, most=most)
        if value is None:
            raise InputError(f"{self.origin} has no {key}, which a {self.text('model_type', '')} model needs.")
        return value

    def whole(self, key: str, default: int, most: int = LARGEST, least: int = 1) -> int:
        value = self.optional(key, most=most, least=least)
        return default if value is None else value

    def optional(self, key: str, default: int | None = None, most: int = LARGEST, least: int = 1) -> int | None:
        """Reads a whole number. `null` gives None, and only an absent key gives the default."""
        if self.values.get(key) is None:
            return None if key in self.values else default
        number = _number(self.values[key])
        if not (least <= number <= most and number.is_integer()):
            raise self.refusal(key, f"it must be a whole number from {least} to {most:,}")
        return int(number)

    def positive(self, key: str, default: float | None = None, most: float = 1e12) -> float | None:
        if self.values.get(key) is None:
            return None if key in self.values else default
        if not 0 < (number := _number(self.values[key])) <= most:
            raise self.refusal(key, f"it must be a number above 0, and at most {most:g}")
        return number

    def coefficient(self, key: str, default: float | None = None) -> float | None:
        """Reads the coefficient of a loss, which may be 0 to turn the loss off."""
        return 0.0 if _number(self.values.get(key)) == 0 else self.positive(key, default)

    def numbers(self, key: str, default: tuple[int, ...], least: int = 0) -> tuple[int, ...]:
        if (listed := self.values.get(key)) is None:
            return default
        numbers = list(map(_number, listed)) if isinstance(listed, list) else [math.nan]
        if len(numbers) > MOST_LAYERS or not all(least <= one <= MOST_LAYERS and one.is_integer() for one in numbers):
            raise self.refusal(key, f"it must be a list of whole numbers from {least} to {MOST_LAYERS:,}")
        return tuple(map(int, numbers))

    def flag(self, key: str, default: bool) -> bool:
        if self.values.get(key) is None:
            return default
        if (flag := _FLAGS.get(str(self.values[key]).strip().lower())) is None:
            raise self.refusal(key, "it must be true or false")
        return flag

    def text(self, key: str, default: str) -> str:
        if (value := self.values.get(key)) is None:
            return default
        if not isinstance(value, str):
            raise self.refusal(key, "it must be a name in quotes")
        return value.strip().lower()

    def activation(self, key: str, default: str) -> str:
        return self.known_activation(key, self.text(key, default))

    def known_activation(self, key: str, name: str) -> str:
        if name not in _ACTIVATIONS:
            raise self.refusal(key, f"the activation must be one of {', '.join(_ACTIVATIONS)}")
        return name

    def rope(self, key: str, old_key: str, default: float, most: float = 1e12) -> float:
        """Reads a RoPE setting from rope_parameters, where transformers 5 keeps it, or else from `old_key`."""
        section = self.values.get("rope_parameters")
        inner = ConfigJson(section if isinstance(section, dict) else {}, self.origin)
        return inner.positive(key, most=most) or self.positive(old_key, most=most) or default

    def rotary_share(self, default: float) -> float:
        return self.rope("partial_rotary_factor", "partial_rotary_factor", default, most=1)

    def rope_scaling(self) -> RopeScaling | None:
        section = self.section("rope_scaling" if self.values.get("rope_scaling") else "rope_parameters")
        kind = section.text("rope_type", section.text("type", "default"))
        if kind in ("default", "mrope"):  # for text, M-RoPE's three position axes are identical
            return None
        settings = section.without(*_NOT_OF_SCALING).values | {key: section.positive(key) for key in _SCALING_NUMBERS}
        settings["original_max_position_embeddings"] = section.optional("original_max_position_embeddings", most=2**30)
        stated = {key: value for key, value in settings.items() if value is not None}
        return RopeScaling(kind=kind, text=self.as_text(**stated))

    def pattern(self, key: str, known: tuple[str, ...], layers: int, usual: Pattern) -> Pattern:
        """Reads a list with one type for each layer. If it matches `usual`, that rule is kept for other depths."""
        names = self.values.get(key)
        if names is None or names == list(usual.spelled_out(layers)):
            return replace(usual, listed=layers)
        if not isinstance(names, list) or len(names) != layers or any(name not in known for name in names):
            raise self.refusal(key, f"it must list {' or '.join(known)} for each of the {layers} layers")
        return Pattern.found_in(tuple(names))

    def insist(self, key: str, usual: bool) -> None:
        """Rejects any value but `usual`, for a flag that would give an unsupported architecture."""
        if self.flag(key, usual) != usual:
            raise self.refusal(key, f"only {json.dumps(usual)} is supported")

    def refusal(self, key: str, allowed: str) -> InputError:
        return InputError(f"{self.origin}: {key}={json.dumps(self.values[key])[:60]} is not allowed: {allowed}.")


def _number(value: object) -> float:
    """Converts a value to a float. Anything that is not a number becomes NaN, which fails every range check."""
    try:
        return float(value) if isinstance(value, int | float | str) and not isinstance(value, bool) else math.nan
    except (ValueError, OverflowError):
        return math.nan
