"""One file for each architecture, which turns its config.json into blocks and says how transformers builds it."""

from pkgutil import resolve_name

from hpsearch.models.transformer import Transformer

_CLASSES = (
    "gpt3:Gpt3",
    "gpt_neox:GptNeox",
    "opt:Opt",
    "llama:Llama",
    "mistral:Mistral",
    "mistral:Mixtral",
    "qwen:Qwen2",
    "qwen:Qwen3",
    "qwen_moe:Qwen3Moe",
    "qwen_next:Qwen3Next",
    "qwen_next:Qwen35",
    "qwen_next:Qwen35Moe",
    "qwen_vl:Qwen2Vl",
    "qwen_vl:Qwen25Vl",
    "qwen_vl:Qwen3Vl",
    "qwen_vl:Qwen3VlMoe",
    "deepseek:DeepseekV2",
    "deepseek:DeepseekV3",
    "deepseek:KimiK2",
    "glm:Glm4Moe",
    "gpt_oss:GptOss",
    "llama4:Llama4",
    "minimax:MinimaxM2",
    "nemotron:NemotronH",
    "phi:Phi3",
    "olmo:Olmo2",
    "gemma:Gemma",
    "gemma:Gemma2",
    "gemma:Gemma3",
    "bert:Bert",
    "t5:T5",
    "t5:Mt5",
)
FAMILIES: dict[str, type[Transformer]] = {
    kind.family: kind for kind in (resolve_name(f"{__name__}.{name}") for name in _CLASSES)
}
