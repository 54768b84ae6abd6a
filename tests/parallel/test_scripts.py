"""Scripts that start their own ranks, with pycaffe's names."""

from pathlib import Path

import pytest

import netrun
from tests.helpers import assert_close, project, weights, write
from tests.parallel.support import NETRUN, call

SCRIPT = """
import multiprocessing
import caffe

def rank_main(rank, uid):
    caffe.set_device(rank)
    caffe.set_mode_gpu()
    caffe.set_solver_count(2)
    caffe.set_solver_rank(rank)
    caffe.set_multiprocess(True)
    solver = caffe.SGDSolver("solver.prototxt")
    nccl = caffe.NCCL(solver, uid)
    nccl.bcast()
    timer, norms = caffe.Timer(), []
    if rank == 0:
        note = lambda: norms.append(abs(solver.net.params["conv"][0].diff).sum())
        solver.net.before_backward(lambda layer: timer.start())
        solver.add_callback(lambda: None, note)
    solver.add_callback(nccl)
    if rank == 0:
        solver.add_callback(lambda: None, note)
    if solver.param.layer_wise_reduce:
        solver.net.after_backward(nccl)
    solver.step(solver.param.max_iter)
    if caffe.solver_rank() == 0:
        solver.snapshot()
        caffe.log("100%% done: %s %s" % (timer.ms > 0, norms[0] != norms[1]))

caffe.init_log()
uid = caffe.NCCL.new_uid()
processes = [multiprocessing.get_context("fork").Process(target=rank_main, args=(r, uid), daemon=True) for r in (0, 1)]
for process in processes:
    process.start()
for process in processes:
    process.join()
    assert process.exitcode == 0
"""


@pytest.mark.posix
def test_a_script_in_the_manner_of_caffes_gets_one_ranks_weights():
    project("max_iter: 6 display: 5 test_iter: 3 test_interval: 3")
    text = "".join(line for line in Path("net.prototxt").read_text().splitlines(True) if "BatchNorm" not in line)
    write("net.prototxt", text)
    log = call(*NETRUN, "python", write("train.py", SCRIPT))
    assert "] 100% done: True True\n" in log
    assert log.count("Iteration 5, lr") == 1
    write("net.prototxt", text.replace("batch_size: 4", "batch_size: 8"))
    alone = netrun.get_solver("solver.prototxt")
    alone.step(6)
    assert_close(
        weights(netrun.Net("net.prototxt", netrun.TRAIN, "out/run_iter_6.caffemodel")), weights(alone.net), 2e-5
    )
