"""Replays cases recorded from Caffe 1.0, on a CPU in float32, through the pycaffe interface.

Each group's cases.json describes its cases. Case NAME has NAME.prototxt, usually NAME.npz, and may use other NAME.*
files and the group's data/. An error may be `tol` times the array's largest magnitude, plus `atol`.
"""

import gc
import glob
import json
import os
import shutil
import sys
import tempfile
import types

import numpy as np

TOL, ATOL = 1e-4, 1e-6


def drawn(seed, scale, shape):
    """A large input or weight array, stored as its recipe. RandomState's streams are frozen across numpy versions."""
    return np.float32(scale * np.random.RandomState(seed).standard_normal(shape))


def folded(array, size):
    """A large result, stored as a few sums: value i goes, with a fixed random sign, into sum i % size."""
    signs = np.where(np.random.RandomState(0).random_sample(array.size) < 0.5, -1.0, 1.0)
    return np.bincount(np.arange(array.size) % size, signs * array.ravel(), size)


def provide_python_layers(module, name):
    """Make NAME.py importable as NAME, with `caffe` bound to the module under test."""
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].caffe = module
    with open(name + ".py") as f:
        exec(f.read(), vars(sys.modules[name]))


class Case:
    """One case's description and arrays, and the mismatches found so far."""

    def __init__(self, module, name, spec):
        self.module, self.name, self.spec = module, name, spec
        self.arrays, self.errors = {}, []
        if os.path.exists(name + ".npz"):
            with np.load(name + ".npz") as stored:
                self.arrays = dict(stored)
        self.arrays.update((key, drawn(*recipe)) for key, recipe in spec.get("drawn", {}).items())

    def under(self, *parts):
        """[(rest of the key, array)] for the keys that start with these parts."""
        prefix = "".join("%s/" % p for p in parts)
        return [(k[len(prefix) :], a) for k, a in sorted(self.arrays.items()) if k.startswith(prefix)]

    def equal(self, what, got, want):
        if got != want:
            self.errors.append("%s: got %s, expected %s" % (what, got, want))
        return got == want

    def close(self, key, got, want):
        got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
        if key in self.spec.get("folded", {}):
            if not self.equal(key + " shape", list(got.shape), self.spec["folded"][key]):
                return
            got = folded(got, want.size)
        if not self.equal(key + " shape", got.shape, want.shape) or not want.size:
            return
        size = np.abs(want) if self.spec.get("pointwise") else np.abs(want).max()
        allowed = self.spec.get("tol", TOL) * size + self.spec.get("atol", {}).get(key, ATOL)
        error = np.abs(got - want)
        bad = ~(error <= allowed)  # a NaN is bad too
        if bad.any():
            at = np.unravel_index(np.argmax(np.where(bad, error, -1)), want.shape)
            self.errors.append(
                "%s: error %.3g, allowed %.3g (%d of %d values; at %s got %.7g, expected %.7g)"
                % (
                    key,
                    error[at],
                    np.broadcast_to(allowed, want.shape)[at],
                    bad.sum(),
                    bad.size,
                    [int(i) for i in at],
                    got[at],
                    want[at],
                )
            )

    def net(self, path=None):
        options = {k: self.spec[k] for k in ("weights", "level", "stages") if k in self.spec}
        phase = getattr(self.module, self.spec.get("phase", "TRAIN"))
        return self.module.Net(path or self.name + ".prototxt", phase, **options)


def param(net, key):
    layer, index = key.rsplit("/", 1)
    return net.params[layer][int(index)]


def fields(message):
    """{field number: [value]} of one binary protobuf message; values are ints or bytes."""
    found, at = {}, 0

    def varint():
        nonlocal at
        value = shift = 0
        while True:
            byte, at = message[at], at + 1
            value, shift = value | (byte & 127) << shift, shift + 7
            if byte < 128:
                return value

    while at < len(message):
        number, wire = divmod(varint(), 8)
        if wire == 0:
            value = varint()
        else:
            size = varint() if wire == 2 else {1: 8, 5: 4}[wire]
            value, at = message[at : at + size], at + size
        found.setdefault(number, []).append(value)
    return found


def read_fields(path):
    with open(path, "rb") as f:
        return fields(f.read())


def blob_array(message):
    blob, shape, dim, shift = fields(message), [], 0, 0
    for byte in b"".join(fields(blob.get(7, [b""])[0]).get(1, [])):  # packed varints
        dim, shift = dim | (byte & 127) << shift, shift + 7
        if byte < 128:
            shape, dim, shift = shape + [dim], 0, 0
    return np.frombuffer(b"".join(blob[5]), "<f4").reshape(shape)


def check_caffemodel(case, path, params):
    saved = {
        "%s/%d" % (layer[1][0].decode(), i): blob_array(blob)
        for layer in map(fields, read_fields(path)[100])
        for i, blob in enumerate(layer.get(7, []))
    }
    if case.equal("params in " + path, sorted(saved), sorted(params)):
        for key, want in sorted(params.items()):
            case.close("saved/" + key, saved[key], want)


def replay_net(case):
    spec = case.spec
    if os.path.exists(case.name + ".py"):
        provide_python_layers(case.module, case.name)
    if "before" in spec:
        case.net(spec["before"]).forward()
        gc.collect()
    net = case.net()
    case.equal("inputs", list(net.inputs), spec["inputs"])
    case.equal("outputs", [n for n in net.outputs if "_split_" not in n], spec["outputs"])
    params = dict(case.under("loaded") + case.under(0, "param"))
    shapes = {"%s/%d" % (n, i): b.data.shape for n, blobs in net.params.items() for i, b in enumerate(blobs)}
    if not case.equal("param shapes", shapes, {k: a.shape for k, a in params.items()}):
        return
    for key, want in case.under("loaded"):
        case.close("loaded/" + key, param(net, key).data, want)
    if "memory/data" in case.arrays:
        net.set_input_arrays(case.arrays["memory/data"], case.arrays["memory/label"])

    for p in range(spec.get("passes", 1)):
        for key, value in case.under(p, "param"):
            param(net, key).data[...] = params[key] = value
        resized = [(n, a) for n, a in case.under(p, "in") if net.blobs[n].data.shape != a.shape]
        if resized and p == 0:
            case.equal("shape of input " + resized[0][0], net.blobs[resized[0][0]].data.shape, resized[0][1].shape)
        for name, value in resized:
            net.blobs[name].reshape(*value.shape)
        if resized:
            net.reshape()
        for name, value in case.under(p, "in"):
            net.blobs[name].data[...] = value
        result = net.forward(blobs=spec["inner"]) if "inner" in spec else net.forward()
        case.equal("missing from the result of forward()", [n for n in spec["outputs"] if n not in result], [])
        for name, want in case.under(p, "out"):
            case.close("%d/out/%s" % (p, name), net.blobs[name].data, want)
        if spec.get("backward"):
            if not spec.get("accumulate"):
                net.clear_param_diffs()
            for name, value in case.under(p, "top_diff"):
                net.blobs[name].diff[...] = value
            net.backward()
            for name, want in case.under(p, "in_diff"):
                case.close("%d/in_diff/%s" % (p, name), net.blobs[name].diff, want)
            for key, want in case.under(p, "param_diff"):
                case.close("%d/param_diff/%s" % (p, key), param(net, key).diff, want)
        params.update(case.under(p, "param_after"))
        for key, want in sorted(params.items()):
            case.close("%d/param_after/%s" % (p, key), param(net, key).data, want)
        if case.errors:
            return
    if spec.get("save"):
        net.save("saved.caffemodel")
        check_caffemodel(case, "saved.caffemodel", params)


def replay_random(case):
    """Every unit (one value, or one sample) must equal one of a few choices, each about as often as in Caffe."""
    net, blob, choices = case.net(), case.spec["blob"], case.arrays["choices"]
    for name, value in case.under("in"):
        net.blobs[name].data[...] = value
    net.forward()
    got = np.array(net.blobs[blob].data)
    if not case.equal(blob + " shape", got.shape, choices.shape[1:]):
        return
    units = np.arange(case.spec["units"])
    choices = choices.reshape(len(choices), len(units), -1)
    taken = np.abs(choices - got.reshape(len(units), -1)).max(axis=2).argmin(axis=0)
    case.close("choices", got.reshape(len(units), -1), choices[taken, units])
    for i, odds in enumerate(case.spec["odds"]):
        seen, mean = (taken == i).sum(), odds * len(units)
        if abs(seen - mean) > 6 * np.sqrt(mean * (1 - odds)):
            case.errors.append("choice %d: taken %d times, expected about %d" % (i, seen, mean))
    for name, want in case.under("diff_choices"):
        net.blobs[blob].diff[...] = case.arrays["top_diff"]
        net.backward()
        case.close(
            "diff_choices/" + name,
            net.blobs[name].diff.reshape(len(units), -1),
            want.reshape(choices.shape)[taken, units],
        )


def replay_solver(case):
    spec, path = case.spec, case.name + ".prototxt"
    solver = case.module.get_solver(path)
    if "restore" in spec:
        solver.restore(spec["restore"])
    else:
        solver.net.copy_from(spec["weights"])
    case.equal("first iteration", solver.iter, spec["start"])
    case.equal("number of test nets", len(solver.test_nets), len(spec["test_iter"]))
    state = case.name + "_iter_%d.solverstate" + (".h5" if spec.get("hdf5") else "")
    seen = {}
    if spec.get("solve"):
        solver.solve()
    else:
        for it in range(spec["start"], spec["stop"]):
            if it == spec.get("restart_at"):
                solver.snapshot()
                del solver
                gc.collect()
                solver = case.module.get_solver(path)
                solver.restore(state % it)
            solver.step(1)
            for name, _ in case.under("train"):
                seen.setdefault("train/" + name, []).append(np.array(solver.net.blobs[name].data))
            for key, _ in case.under("test") if it in spec["tested_at"] else []:
                index, name = key.split("/", 1)
                seen.setdefault("test/" + key, []).append(np.array(solver.test_nets[int(index)].blobs[name].data))
        solver.snapshot()
    for key, got in sorted(seen.items()):
        case.close(key, got, case.arrays[key])
    case.equal("last iteration", solver.iter, spec["stop"])
    for key, want in case.under("param"):
        case.close("param/" + key, param(solver.net, key).data, want)
    case.equal("snapshot files", sorted(glob.glob(case.name + "_iter_*")), spec["snapshots"])
    if not spec.get("hdf5"):
        saved = read_fields(state % spec["stop"])
        case.equal("saved iter", saved[1][-1], spec["stop"])
        case.equal("saved current_step", saved.get(4, [0])[-1], spec["current_step"])
        check_caffemodel(case, saved[2][-1].decode(), dict(case.under("param")))
        if case.equal("number of history blobs", len(saved[3]), len(case.under("history"))):
            for index, want in case.under("history"):
                case.close("history/" + index, blob_array(saved[3][int(index)]), want)
    for index, batches in enumerate(spec["test_iter"]):
        net = solver.test_nets[index]
        net.share_with(solver.net)
        runs = [{n: np.array(a, np.float64) for n, a in net.forward().items()} for _ in range(batches)]
        for name, want in case.under("score", index):
            case.close("score/%d/%s" % (index, name), np.mean([run[name] for run in runs], axis=0), want)


def replay_filler(case):
    with open("filler.prototxt", "w") as f:
        f.write(case.spec["prototxt"])
    net = case.net("filler.prototxt")
    values = np.array(param(net, case.spec["param"]).data, np.float64)
    case.equal("shape", list(values.shape), case.spec["shape"])
    if "values" in case.spec:
        case.close("values", values, np.broadcast_to(case.spec["values"], case.spec["shape"]))
    measured = {
        "mean": values.mean(),
        "std": values.std(),
        "min": values.min(),
        "max": values.max(),
        "zero_fraction": (values == 0).mean(),
    }
    for what, slack in sorted(case.spec.get("slack", {}).items()):
        if not abs(measured[what] - case.spec[what]) <= slack:
            case.errors.append("%s: got %.5g, expected %.5g +- %.2g" % (what, measured[what], case.spec[what], slack))


def load_and_run(case, path):
    if case.spec.get("solver"):
        case.module.get_solver(path).step(1)
    else:
        case.net(path).forward()


def replay_refused(case):
    """The repaired text must run (so that refusing everything does not pass); the case itself must not."""
    with open(case.name + ".prototxt") as f, open("repaired.prototxt", "w") as repaired:
        repaired.write(f.read().replace(*case.spec["repair"]))
    failure = attempt(case.module, load_and_run, case, "repaired.prototxt")[1]
    if failure:
        case.errors.append("the repaired text does not run: " + failure)
    if not attempt(case.module, load_and_run, case, case.name + ".prototxt")[1]:
        case.errors.append("accepted, but must be refused: " + case.spec["cause"])


def attempt(module, function, *args):
    """(result, None) or (None, why it failed)."""
    try:
        return function(*args), None
    except module.NetrunError as error:
        return None, str(error)


def replay(module, name, spec):
    case = Case(module, name, spec)
    run = {
        "net": replay_net,
        "random": replay_random,
        "solver": replay_solver,
        "filler": replay_filler,
        "refused": replay_refused,
    }[spec["kind"]]
    try:
        run(case)
    except Exception as error:
        case.errors.append("%s: %s" % (type(error).__name__, error))
    return case.errors


def check(module, folder, name, spec):
    """Replay one case in a scratch copy of its files; returns its mismatches."""
    home = os.getcwd()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:  # Windows keeps a file that is still open
        sources = glob.glob(os.path.join(glob.escape(folder), name + ".*"))
        sources += [os.path.join(d, f) for d, _, files in os.walk(os.path.join(folder, "data")) for f in files]
        for source in sources:
            target = os.path.join(scratch, os.path.relpath(source, folder))
            os.makedirs(os.path.dirname(target), exist_ok=True)
            shutil.copyfile(source, target)
        os.chdir(scratch)
        try:
            errors, failure = attempt(module, replay, module, name, spec)
        except SystemExit:
            errors, failure = None, "called sys.exit() instead of raising an Exception"
        finally:
            os.chdir(home)
    return [failure] if failure else errors


def cases(root):
    """(group, folder, name, description) of every case in a set."""
    indexes = [
        (os.path.basename(os.path.dirname(p)), p)
        for p in sorted(glob.glob(os.path.join(glob.escape(root), "*", "cases.json")))
    ]
    for group, path in indexes + [("fillers", os.path.join(root, "fillers.json"))]:
        if os.path.exists(path):
            with open(path) as f:
                for name, spec in sorted(json.load(f).items()):
                    yield group, os.path.dirname(path), name, spec
