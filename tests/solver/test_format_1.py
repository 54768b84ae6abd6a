"""What netrun 0.1.0 stored, in format version 1, opens whole. That release's own code wrote the files in format_1/."""

import shutil
from pathlib import Path

import pytest

import netrun
from netrun.data.database import open_database
from netrun.formats.datasets import datum, lists
from netrun.formats.metrics import read_curves
from netrun.solver.metrics import Metrics
from netrun.workflows.train import prepare
from tests.helpers import assert_close, project, weights

STORED = Path(__file__).with_name("format_1")
SETTINGS = 'max_iter: 10 snapshot: 7 display: 5 test_iter: 2 test_interval: 5 snapshot_prefix: "{}" snapshot_format: {}'


@pytest.mark.parametrize(("name", "kind"), [("binary", "BINARYPROTO"), ("hdf5", "HDF5")])
def test_a_run_resumes_from_its_snapshot_and_prunes_it_as_its_own(name, kind):
    for path in STORED.glob(f"{name}_iter_7.*"):
        shutil.copy(path, ".")
    solver = prepare(project(SETTINGS.format(name, kind)), resume=True, keep=1)
    places = [net.wiring.layers[0].layer.loader.place for net in (solver.net, *solver.test_nets)]
    assert (solver.iter, solver.seed, places) == (7, 3, [(28, b"00000005"), (16, b"00000006")])
    solver.solve()
    want, got = (
        netrun.Net("net.prototxt", netrun.TRAIN, path)
        for path in (STORED / "binary_iter_10.caffemodel", solver.snapshots.paths(10)[0])
    )
    assert_close(weights(got), weights(want))
    assert not list(Path().glob("*_iter_7.*"))


def test_the_metrics_are_read_and_continued():
    curves = read_curves(Path(shutil.copy(STORED / "binary_metrics.csv", ".")))
    assert curves == {
        "lr": {0: 0.02, 5: 0.02},
        "loss": {0: 2.035753, 5: 0.8433934, 10: 0.5854953},
        "train loss": {0: 2.035753, 5: 0.8433934},
        "test accuracy": {0: 0.125, 5: 0.625, 10: 0.75},
        "test loss": {0: 72.5896, 5: 0.7459077, 10: 0.4272226},
    }
    solver = prepare(project(SETTINGS.format("binary", "BINARYPROTO")), STORED / "binary_iter_7.solverstate")
    solver.listeners.append(Metrics(solver, solver.snapshots.prefix))
    solver.solve()
    assert read_curves(Path("binary_metrics.csv"))["loss"] == pytest.approx(curves["loss"], rel=1e-4)


def test_a_database_of_class_folders_has_its_records_and_classes():
    records = [(key, *datum.decode(value)) for key, value in open_database(STORED / "classes_lmdb").items()]
    assert [(key.decode(), image.ravel().tolist(), label) for key, image, label in records] == [
        ("00000000_cat/a.pgm", [0, 1, 2, 3], 0),
        ("00000001_cat/b.pgm", [10, 11, 12, 13], 0),
        ("00000002_dog/c.pgm", [20, 21, 22, 23], 1),
        ("00000003_émeu/d.pgm", [30, 31, 32, 33], 2),
    ]
    assert lists.read_names(STORED / "classes_lmdb/classes.txt") == ["cat", "dog", "émeu"]
