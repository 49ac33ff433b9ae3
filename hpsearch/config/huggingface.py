"""Reads a model's shape from a Hugging Face config."""

import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hpsearch.backends.launch import python_path
from hpsearch.config.hub import local_path, locate, read_json
from hpsearch.config.quantization import method_of
from hpsearch.core.errors import InputError
from hpsearch.core.libraries import OLDEST
from hpsearch.core.limits import MOST_LAYERS
from hpsearch.core.protocol import SPEC_FILE, InspectionReport, InspectionSpec, read_message, report_file, write_message
from hpsearch.models import FAMILIES
from hpsearch.models.config_json import ConfigJson
from hpsearch.models.other import Other
from hpsearch.models.transformer import Transformer

KEY = "hf_config"
_FILE = "config.json"
_MOST_MEGABYTES = 10
_MOST_INSPECTION_SECONDS = 300
_FAMILY_OF_TYPE = {
    name: family
    for family in FAMILIES.values()
    for name in (*(family.other_types or [family.model_type]), family.vision_type)
    if name
}
# Each thread reserves address space for its stack, buffers and malloc arena, and login nodes limit address space.
_SINGLE_THREADED = {
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "MALLOC_ARENA_MAX"), "1"),
    "CUDA_VISIBLE_DEVICES": "",
}
# Collecting garbage among torch's objects, and freeing them at the end, would take a third of the time.
_INSPECTION = (
    "import gc, os, sys; gc.disable(); from hpsearch.worker.inspection import main; os._exit(main(sys.argv[1:]))"
)
_PARTS = ("text_config", "vision_config", "audio_config")
_LAYER_KEYS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")
_SIZE_KEYS = (
    *("hidden_size", "n_embd", "d_model", "intermediate_size", "vocab_size"),
    *("num_attention_heads", "n_head", "n_heads", "num_key_value_heads"),
)


def name_of(source: str) -> str:
    """Names the model's results folder after its repository, its folder, or its file if that is not config.json."""
    path = Path(os.path.abspath(local_path(source)))  # noqa: PTH100 (a link keeps the name that the user gave it)
    if path.name.lower() == _FILE:
        path = path.parent
    name = path.stem if path.suffix.lower() == ".json" else path.name
    if cached := re.search(r"models--(?:[^/]*--)?([^/]+)/snapshots/", path.as_posix()):
        name = cached[1]
    return re.sub(r"[^\w.+-]+", "_", name).strip("._") or "model"


def read_shape(source: str, trust_remote_code: bool, notes: list[str]) -> Transformer:
    path = locate(KEY, source, [_FILE])
    is_local = local_path(source).exists()
    config = ConfigJson(read_json(path, _MOST_MEGABYTES), str(path) if is_local else f"The {_FILE} of {source}")
    model_type = config.text("model_type", "")
    if not model_type:
        raise InputError(f"{config.origin} has no model_type, so it does not describe a transformers model.")
    if stored_as := method_of(config):
        notes.append(
            f"The checkpoint is quantised ({stored_as}), but its quantization_config is not used for training: "
            "all its weights are laid out in the precision of the search. Dequantise the checkpoint to train from it."
        )
    has_code = "auto_map" in config.values
    if model_type in _FAMILY_OF_TYPE and not (has_code and trust_remote_code):
        if has_code:
            notes.append(f"The config's remote code is not run, so the model is read as a plain {model_type}.")
        return read_known(config)
    code_from = str(path.absolute().parent) if is_local else source
    shape = _inspect(config, code_from if has_code and trust_remote_code else None)
    notes.append(shape.note())
    return shape


def read_known(config: ConfigJson) -> Transformer:
    """Reads a config whose model_type has a family in hpsearch/models/."""
    model_type = config.text("model_type", "")
    family = _FAMILY_OF_TYPE[model_type]
    return family.read_with_vision(config) if model_type == family.vision_type else family.read(config)


def _inspect(config: ConfigJson, code_from: str | None) -> Other:
    """Has transformers build the model without weights, in a subprocess.

    Sizes are checked first, since absurd ones would never finish building.
    """
    if missing := [library for library in OLDEST if find_spec(library) is None]:
        lack = f"its model_type is not a known family, and inspecting it needs {' and '.join(missing)}"
        raise InputError(f"{config.origin} cannot be used: {lack}. Install any recent version.")
    values = _with_checked_sizes(config)
    values.pop("quantization_config", None)
    offline: dict[str, str] = {} if code_from else {"HF_HUB_OFFLINE": "1"}  # some types look for kernels on the hub
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_message(folder / SPEC_FILE, InspectionSpec(config=json.dumps(values), code_from=code_from))
        try:
            ended = subprocess.run(
                [sys.executable, "-P", "-c", _INSPECTION, name],
                env=os.environ | python_path() | _SINGLE_THREADED | offline,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_MOST_INSPECTION_SECONDS,
            )
            report = read_message(report_file(folder, 0), InspectionReport)
        except subprocess.TimeoutExpired:
            report = InspectionReport(problem=f"building it took over {_MOST_INSPECTION_SECONDS} s")
        except FileNotFoundError:
            last_words = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            report = InspectionReport(problem=f"building it ended with code {ended.returncode}. {last_words}")
    if report.model is None:
        raise InputError(f"{config.origin} cannot be used: {report.problem.rstrip('. ')}.")
    assert isinstance(report.model.shape, Other)
    return replace(report.model.shape, family=re.sub(r"\W+", "_", report.model.family))


def _with_checked_sizes(config: ConfigJson) -> dict[str, Any]:
    """Checks the config's sizes, including those of a nested language model or tower."""
    sizes = {key: config.optional(key, most=MOST_LAYERS) for key in _LAYER_KEYS} | {
        key: config.optional(key) for key in _SIZE_KEYS if not isinstance(config.values.get(key), list)
    }
    parts = {key: _with_checked_sizes(config.section(key)) for key in _PARTS if config.values.get(key)}
    return config.values | {key: size for key, size in sizes.items() if size} | parts
