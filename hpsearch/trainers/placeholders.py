"""The placeholder values that a user's command can take. A trainer's reported layout is checked against them."""

import re
from collections.abc import Mapping, Sequence

from hpsearch.core.job import Job
from hpsearch.core.knobs import KNOBS, SERVING_KNOBS
from hpsearch.core.layout import Layout
from hpsearch.trainers.script import Shell


def values_of(job: Job, layout: Layout) -> dict[str, str]:
    values: dict[str, object]
    if traffic := job.traffic:
        values = {
            **{"tp": layout.tp, "pp": layout.pp, "dp": layout.dp, "ep": layout.ep},
            **{"max_num_seqs": layout.mbs, "max_num_batched_tokens": layout.batched_tokens},
            **{"max_model_len": job.model.seq_length, "kv_cache_dtype": "fp8" if traffic.has_fp8_cache else "auto"},
            **_of_job(job, layout),
        }
    elif generation := job.generation:
        values = {
            **{knob.short: knob.value_in(layout) for knob in SERVING_KNOBS},
            **{"topk": generation.top_k, "topp": generation.top_p},
            **{key: getattr(generation, key) for key in ("input_len", "output_len", "beam_width")},
            **_of_job(job, layout),
        }
    else:
        batch, spelled = (
            job.global_batch_size,
            ((name, knob.spelled(knob.stated_in(layout))) for name, knob in KNOBS.items()),
        )
        knobs = {name: int(value) if isinstance(value, bool) else value for name, value in spelled}
        values = {
            **{name: value for name, value in knobs.items() if KNOBS[name].is_parallelism},
            **{"mbs": layout.mbs, "gbs": batch, "micro_batches": layout.micro_batches(batch)},
            **knobs,
            "sequence_parallel": int(layout.sequence_parallel),
            **_of_job(job, layout),
            "seq_length": job.model.seq_length,
            "decoder_seq_length": job.model.decoder_seq_length,
        }
    return {name: str(value) for name, value in values.items()}


def _of_job(job: Job, layout: Layout) -> dict[str, object]:
    shape = ("num_layers", "hidden_size", "ffn_hidden_size", "num_heads", "num_kv_heads", "vocab_size")
    return {
        "stage_layers": ",".join(map(str, layout.stage_layers)),
        "num_nodes": job.hardware.num_nodes,
        "gpus_per_node": job.hardware.gpus_per_node,
        "world_size": job.hardware.world_size,
        "precision": job.precision,
        **{key: getattr(job.model, key) for key in shape},
    }


def with_placeholders_filled(words: Sequence[str], extras: Mapping[str, str]) -> list[str]:
    """Fills in the user's own knobs.

    A word that becomes empty is dropped, so that a knob can turn a switch on and off.
    """
    placeholder = re.compile("|".join(re.escape(f"{{{name}}}") for name in extras))
    filled = (
        (word, placeholder.sub(lambda match: extras[match[0][1:-1]], word))
        if not isinstance(word, Shell) and placeholder.search(word)
        else (word, word)
        for word in words
    )
    return [new for old, new in filled if new or not old]
