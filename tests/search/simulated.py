"""A search over a made-up cluster, through the real loop and store."""

from types import SimpleNamespace

from hpsearch.core.request import SearchLimits
from hpsearch.core.trial import Outcome, Source, Status
from hpsearch.search.loop import Search, stored_results
from hpsearch.search.store import Store
from hpsearch.search.strategies import STRATEGIES

QUIET = SimpleNamespace(started=lambda layouts: None, finished=lambda number, result: None)


def timed(seconds, size=1, wall=0):
    return Outcome(Status.OK, step_times=(seconds,) * 5, allocated_bytes=size, device_bytes=size, wall_seconds=wall)


def search(plan, folder, run_trial, strategy="grid", source=Source.MEASURED, retry_failed=False, **limits):
    store = Store(folder, {"job": "test"})
    results = stored_results(plan, source, store, retry_failed=retry_failed)
    reason = Search(
        plan=plan,
        source=source,
        strategy=STRATEGIES.get(strategy, strategy),
        limits=SearchLimits(**limits),
        store=store,
        run_trial=run_trial,
        progress=QUIET,
    ).run(results)
    return results, reason
