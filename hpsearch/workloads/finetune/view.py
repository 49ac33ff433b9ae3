"""What a fine-tuning search reports beyond what pretraining does."""

from hpsearch.core.finetuning import OFFLOAD_ALL, Finetuning
from hpsearch.core.result import Ranking, Result
from hpsearch.core.units import counted, readable
from hpsearch.report.terminal import figure
from hpsearch.workloads.pretrain.view import TrainingView


class TuningView(TrainingView):
    @property
    def _finetuning(self) -> Finetuning:
        assert self.job.finetuning
        return self.job.finetuning

    @property
    def _counts_samples(self) -> bool:
        """Whether speed is given in samples, rather than in tokens and days."""
        return self._finetuning.objective != "lm"

    @property
    def _priced_work(self) -> tuple[str, float]:
        of_samples = ("a million samples", 1e6 / self.job.global_batch_size)
        return of_samples if self._counts_samples else super()._priced_work

    def _speed_and_memory(self, where: str) -> dict[str, str]:
        of_samples = {"Samples/s": "Samples per Second", "GiB": "Peak Memory GiB"}
        return of_samples if self._counts_samples else super()._speed_and_memory(where)

    def job_lines(self) -> list[str]:
        if (tuning := self._finetuning).is_pretraining:
            return super().job_lines()
        trained = "all weights" if tuning.method == "full" else f"{tuning.adapters} (method={tuning.method})"
        workload = f"The job trains {trained}, with the {tuning.objective} objective and {tuning.optimizer}."
        return [*super().job_lines(), workload]

    def _so(self, winner: Result) -> str:
        if not self._counts_samples:
            return super()._so(winner)
        steps = counted(winner.layout.micro_batches(self.job.global_batch_size), "accumulation step")
        return f" ({steps}), which is {figure(self.speed(winner.seconds).samples_per_second)} samples a second."

    def winner_sentence(self, ranking: Ranking) -> str:
        offload = ranking.ranked[0].layout.offload
        # What is trained waits on the host with its gradient and Adam's state, in fp32.
        per_parameter = 16 * bool(offload) if self._finetuning.method == "full" else 2 * (offload == OFFLOAD_ALL)
        size = self.job.model.num_parameters * per_parameter / self.job.hardware.num_nodes
        host = f" Each node needs about {readable(size)} of host memory, which is not checked." * (size > 0)
        return super().winner_sentence(ranking) + host
