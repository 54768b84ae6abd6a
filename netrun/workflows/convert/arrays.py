"""The conversions that only move arrays between formats: weights, Minerva's momentum and mean images."""

from pathlib import Path

import numpy as np

from netrun.convert import minerva
from netrun.convert.check import MismatchError
from netrun.errors import FileError, NetrunError, require, shape_text
from netrun.formats.weights import blobs, caffemodel
from netrun.formats.weights.named_arrays import READERS, WRITERS, Weights, fingerprints, stored, write_caffemodel
from netrun.formats.weights.solverstate import SolverState, caffes_fields, read_state
from netrun.logs import log
from netrun.plan.graph import Shape
from netrun.workflows.convert.job import ConversionJob


def _fitted_weights(job: ConversionJob) -> Weights:
    if job.options.random_weights:
        return job.model(job.deployment.definition).arrays()
    require(job.weights_kind, "give the net's weights too, or --random-weights")
    arrays = job.read_weights()
    if not arrays:
        raise FileError(f"{job.weights_name} holds no weights for this net")
    if "prototxt" not in job.files and job.to != "minerva":
        return arrays
    fitted = job.layout.fitted(arrays, job.weights_name, job.options.allow_unfilled)
    if left := [repr(name) for name in arrays if name not in fitted]:
        log.warning("Left out the weights of layers that the net does not have: %s", ", ".join(left))
    return fitted


def move_weights(job: ConversionJob) -> None:
    """Writes the weights in another format. No arithmetic is done, so every array must read back the same."""
    with job.staged() as (path,):
        defined = "prototxt" in job.files or (job.weights_kind == job.to == "caffemodel")
        net = job.definition.message if defined and job.to == "caffemodel" else None
        arrays = _fitted_weights(job)
        expected = fingerprints(arrays)
        if job.to == "minerva":
            shapes = _write_minerva(job, path, arrays)
        elif net:
            write_caffemodel(path, arrays, net, card=job.card.packed())
        else:
            WRITERS[job.to](path, arrays)
        del arrays
        again = minerva.read_snapshot(path, job.layout, shapes) if job.to == "minerva" else READERS[job.to](path)
        _same(job, expected, again)


def _write_minerva(job: ConversionJob, folder: Path, arrays: Weights) -> dict[str, list[Shape]]:
    """Returns the shapes of the arrays, which the files do not record."""
    layout, state = job.layout, job.state
    history = minerva.history_by_layer(layout, arrays, state, job.files["solverstate"]) if state else {}
    minerva.write_snapshot(folder, layout, arrays, history)
    shapes = {name: [blob.values.shape for blob in own if blob] for name, own in arrays.items()}
    _same(job, fingerprints(history), minerva.read_snapshot(folder, layout, shapes, momentum=True))
    return shapes


def import_momentum(job: ConversionJob) -> None:
    folder, iteration = job.files["minerva"], job.options.iteration
    if iteration is None:
        raise NetrunError("give --iteration: for Minerva's snapshotK, it is K times the solver's snapshot interval")
    with job.staged(".caffemodel") as (state_path, weights_path):
        arrays, net = (_fitted_weights(job), job.definition.message)
        by_layer = minerva.read_snapshot(folder, job.layout, minerva.shapes_of(job.layout, folder), momentum=True)
        history = minerva.history_in_order(job.layout, by_layer, folder)
        write_caffemodel(weights_path, arrays, net)
        state = SolverState(iteration, job.result.files[1], history, schedule_steps=0)
        state_path.write_bytes(caffes_fields(state).SerializeToString())
        _same(job, fingerprints({"history": history}), {"history": read_state(state_path).history})
        _same(job, fingerprints(arrays), caffemodel.read_weights(weights_path))


def convert_mean(job: ConversionJob) -> None:
    [(kind, source)] = job.files.items()
    image, to_npy = blobs.read_mean(source, npy=kind == "npy"), job.to == "npy"
    with job.staged() as (path,):
        path.write_bytes(blobs.mean_bytes(image.astype(np.float32), to_npy))
        _same(job, fingerprints({"mean": [stored(image)]}), {"mean": [stored(blobs.read_mean(path, to_npy))]})
    job.result.notes.append(f"The mean is {shape_text(image.shape)}")


def _same(job: ConversionJob, expected: dict[str, tuple[tuple[int, ...], int]], arrays: Weights) -> None:
    got = fingerprints(arrays)
    for name in expected | got:
        if expected.get(name) != got.get(name):
            raise MismatchError(f"the array {name!r} does not read back as it was; nothing was written")
    job.result.check = "the largest difference is 0: every array reads back the same"
