"""Paths in a prototxt, as people type them on Windows."""

import pytest

from netrun.formats.definitions.prototxt import read_solver
from netrun.formats.outputs import write_whole


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (r"D:\data\train_lmdb", "D:/data/train_lmdb"),
        (r"C:\Users\Zoë\2020\x", "C:/Users/Zoë/2020/x"),
        (r"out\run", "out/run"),
        ("C:\\out\\", "C:/out/"),
        (r"\\server\share", "//server/share"),
        (r"D:\\data\\train", r"D:\data\train"),
        (r"Zo\303\253\'s", "Zoë's"),
    ],
)
def test_a_path_means_what_was_typed(typed, meant):
    layer = f'layer {{ name: "a\\tb" data_param {{ source: "{typed}" }} }}'
    write_whole("solver", f'snapshot_prefix: "{typed}"\nnet_param {{\n{layer}\nlayer {{ }} }}'.encode())
    solver = read_solver("solver")
    net = solver.inline_net("net_param")
    assert solver.message.snapshot_prefix == net.message.layer[0].data_param.source == meant
    assert net.place(0) == "solver:3: layer 'a\\tb'"
