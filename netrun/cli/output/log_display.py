"""Reports a run to a pipe or a file, in the words of Caffe's log."""

from netrun.logs import log
from netrun.net import Net
from netrun.solver import Solver
from netrun.workflows.evaluate import Evaluation, log_batch
from netrun.workflows.timing import Timing


class LogDisplay:
    def follow(self, solver: Solver) -> None:
        log.info("Starting Optimization")

    def after_batch(self, number: int, batches: int, net: Net) -> None:
        log_batch(number, batches, net)

    def evaluated(self, result: Evaluation) -> None:
        log.info("Scored %s", result.scored)
        log.info("Loss: %g", result.loss)
        for score in result.scores:
            log.info("%s", score)

    def timed(self, timing: Timing) -> None:
        log.info("*** Benchmark begins ***")
        log.info("Testing for %d iterations.", timing.iterations)
        log.info("Average time per layer: ")
        for name, forward, backward in timing.layers:
            log.info("%10s\tforward: %g ms.", name, forward)
            log.info("%10s\tbackward: %g ms.", name, backward)
        log.info("Average Forward pass: %g ms.", timing.forward)
        log.info("Average Backward pass: %g ms.", timing.backward)
        log.info("Average Forward-Backward: %g ms.", timing.forward + timing.backward)
        log.info("Total Time: %g ms.", (timing.forward + timing.backward) * timing.iterations)
        log.info("*** Benchmark ends ***")
