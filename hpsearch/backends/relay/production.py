"""The parts that the production launchers of ssh and Kubernetes have in common."""

from pathlib import Path
from shlex import join, quote

import jinja2

from hpsearch.backends.base import ProductionRun
from hpsearch.backends.relay.order import changing_here, surroundings
from hpsearch.core.cluster import Cluster
from hpsearch.core.units import in_seconds


def production_task(cluster: Cluster, workdir: str | None, run: ProductionRun) -> str:
    """Returns the shell code that each node runs. It expects $launch to name the node's copy of the launch folder."""
    script, limit = (
        quote(run.script),
        f"timeout --foreground {in_seconds(run.time_limit):.0f} " if run.time_limit else "",
    )
    lines = [
        'hpsearch_arguments=("$@"); set --',  # conda's `source activate` would take them for an environment's name
        *surroundings(cluster, workdir, cluster.environment),
        f'grep -avxF -- {quote(changing_here())} "$launch"/{script} >"$launch/.node.sh"',
        f'exec {limit}bash "$launch/.node.sh" "${{hpsearch_arguments[@]}}"',
    ]
    return "\n".join(lines)


def rendered(template: Path, **values: object) -> str:
    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined, keep_trailing_newline=True, comment_start_string="{##"
    )
    environment.filters |= {"word": quote, "words": join}
    return environment.from_string(template.read_text()).render(values)
