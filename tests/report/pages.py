"""Searches whose report.html the tests read, and the data in such a page."""

import json
import re
from pathlib import Path

from tests.stand_in import FOLDER, on_script

PAGE = FOLDER / "final_result/report.html"
OUT = Path("out/final_result/report.html")
HOSTILE = "</td></script><script>document.title='pwned'</script><img src=x>"
# Three steps of warm-up, and then a step time that falls as the micro-batch grows.
BODY = f"""
case $HPSEARCH_MBS in
    1) echo "ValueError: {HOSTILE}"; exit 1;;
    12) echo "CUDA out of memory"; exit 1;;
    *) echo peak_memory_gib: 0.$HPSEARCH_MBS; printf 'step_time: 0.%s\\n' 9 5 3
       yes step_time: 0.0$((10 - HPSEARCH_MBS)) | head -7;;
esac
"""
PREDICTED = ["search_config=llama/70b", "hardware=h100", "engine=megatron", "logs=out"]
SMALL = ["search_config=llama/8b", "hardware=h100", "num_nodes=2", "mbs=1", "cp=1", "logs=out"]
CARDS = [*SMALL[:1], *SMALL[3:], "action=plan", "engine.profile=megatron", "vp=1", "num_tokens_in_b=100"]
CARDS += ["hardware=[h100,b200]", "num_nodes=[1,4]", "prices.h100=2.5", "prices.b200=5", "max_training_days=5"]


def measured(*more):
    """The arguments of a training search and an inference search, each on a stand-in."""
    arguments = on_script(BODY, "run_inference_hp_search=true", mbs=(1, 2, 3, 4, 5, 12))
    serving = ["engine=command", "command=bash serve.sh", "tensor_parallel_sizes=1", "top_n=2"]
    arguments += [f"search_config.inference_settings.run.{setting}" for setting in serving]
    Path("serve.sh").write_text("yes latency_ms: 1$HPSEARCH_BS | head -7")
    return [*arguments, "search_config.inference_settings.benchmark.batch_sizes=[1,2]", *more]


def data_of(path, part=0):
    return json.loads(re.findall(r'<script type="application/json">(.*?)</script>', path.read_text())[part])


def rows_of(data):
    return [dict(zip(data["fields"], row, strict=True)) for row in data["rows"]]
