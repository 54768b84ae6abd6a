"""What is said of a machine whose driver, card or libraries will not do."""

import ctypes
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import netrun
from netrun import NetrunError
from netrun.backends import default_backend
from netrun.backends.cuda import driver
from netrun.backends.cuda.backend import CudaBackend
from netrun.backends.cuda.device import open_device
from tests.backends.cuda import stand_in
from tests.conftest import REAL_GPU
from tests.helpers import assert_close, build, conv, exact, in_place, pool, run, source, write
from tests.parallel.support import call

on_stand_in = pytest.mark.skipif(REAL_GPU, reason="changes the stand-in")


@pytest.fixture
def machine(monkeypatch):
    """Sets up a driver for this version of CUDA, cards of these compute capabilities, and libraries."""

    def set_up(cuda=13000, cards=(90,), status=0, built=(13, 13, 13), cudnn=92900, absent=""):
        def answering(function):
            return lambda out, *arguments: setattr(out._obj, "value", function(*arguments))

        library = SimpleNamespace(
            cuInit=lambda flags: status,
            cuDeviceGetCount=answering(lambda: len(cards)),
            cuDriverGetVersion=answering(lambda: cuda),
            cuDeviceGet=answering(int),
            cuDeviceGetAttribute=answering(lambda digit, card: divmod(cards[card], 10)[digit - 75]),
        )
        monkeypatch.setattr(ctypes, "CDLL", lambda name: library)
        monkeypatch.setattr(driver, "_load", lambda name: Path(f"/opt/lib{name}.so"))
        monkeypatch.setattr(
            driver, "_cuda_versions", lambda _: dict(zip(("CuPy", "NVRTC", "cuDNN"), built, strict=True))
        )
        monkeypatch.setenv("CUDNN_FRONTEND_CUDART_LIB_NAME", "")
        for name in "cupy", "cudnn":
            module = SimpleNamespace(backend_version=lambda: cudnn)
            monkeypatch.setitem(sys.modules, name, None if name == absent else module)

    return set_up


CUDA_12 = {"built": (12, 12, 12), "cudnn": 91002}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"status": 803}, r"does not start \(CUDA error 803\)"),
        ({"status": 3}, "forked"),
        ({"cuda": 11080}, "runs only CUDA 11"),
        ({"cuda": 12040, "absent": "cupy"}, r"CuPy is missing .*'\.\[cuda12\]'"),
        ({"absent": "cudnn"}, r"cuDNN is missing .*'\.\[cuda13\]'"),
        ({"cards": [61], "absent": "cupy"}, r"CuPy is missing .*'\.\[cuda12\]'"),
        ({"cards": [70]}, r"capability 7.0, which CUDA 13 no longer serves; .*'\.\[cuda12\]'.*new virtual"),
        ({"cards": [60], "built": (12, 12, 12)}, r"which cuDNN 9.29.0 no longer serves; .*'\.\[cuda12\]'"),
        ({"cards": [37], **CUDA_12}, "capability 3.7, and netrun needs 5.0"),
        ({"cuda": 12080}, r"built for CUDA 13, but the driver runs only 12; .*'\.\[cuda12\]'"),
        ({"built": (12, 12, 13)}, r"different versions of CUDA \(CuPy for 12, NVRTC for 12, cuDNN for 13\)"),
        ({"cudnn": 8907}, r"opt[/\\]libcudnn.so is cuDNN 8.9.7, which is too old"),
    ],
)
def test_a_gpu_that_cannot_be_used_gets_one_line_even_when_quiet(settings, message, machine, logged):
    machine(**settings)
    with pytest.raises(NetrunError, match=message) as raised:
        driver.libraries()
    netrun.set_mode_gpu(quiet=True)
    assert logged.messages == [f"Running on the CPU, not a GPU: {raised.value}"]
    assert "\n" not in logged.messages[0]
    assert not netrun.backends.mode._mode.gpu


@pytest.mark.parametrize("settings", [{"status": 100}, {"status": 34}, {"cards": []}])
def test_a_machine_with_no_gpu_is_passed_over_quietly(settings, machine, logged):
    machine(**settings)
    netrun.set_mode_gpu(quiet=True)
    assert not logged.messages
    netrun.set_mode_gpu()
    assert "finds no GPU" in logged.text


@pytest.mark.parametrize("card", [52, 60, 61, 70, 75, 90])
@pytest.mark.parametrize("cuda", [12020, 13000])
def test_the_cuda12_extra_serves_old_cards(card, cuda, machine):
    machine(cuda, [card], **CUDA_12)
    assert driver.libraries() == (sys.modules["cupy"], sys.modules["cudnn"])


def test_an_old_card_does_not_hide_a_new_one_and_a_wrong_number_is_an_error(machine, logged):
    machine(cards=[35, 86])
    netrun.set_mode_gpu()
    assert not logged.messages
    netrun.set_device(2)
    with pytest.raises(NetrunError, match="there is no GPU 2: the numbers run from 0 to 1"):
        default_backend()


def test_asking_for_the_gpu_after_building_a_net_says_that_it_stays(machine, logged):
    net = build(source("x", 1))
    machine()
    netrun.set_mode_gpu()
    netrun.set_mode_gpu()
    assert logged.text.count("built already stay on the CPU") == 1 and net


@on_stand_in
def test_a_card_without_tf32_trains_in_float32_and_says_so(gpu, monkeypatch, logged):
    monkeypatch.setitem(stand_in.DESCRIPTION, "Compute capability", "7.0")
    netrun.set_mode_gpu()
    assert default_backend(training=True).precision == "float32"
    assert logged.text.count("has no tf32") == 1
    netrun.set_precision("bfloat16")
    with pytest.raises(NetrunError, match="has no bfloat16"):
        default_backend()


def test_the_libraries_errors_are_worded_and_others_are_left_alone(gpu):
    busy = type("CUDARuntimeError", (RuntimeError,), {"__module__": "cupy_backends.cuda.api.runtime", "status": 46})
    for error, message in (busy("busy\nmore"), r"\(busy\); another process"), (RuntimeError("execute"), "--check"):
        with pytest.raises(NetrunError, match=f"GPU 0 failed .*{message}"), open_device(0).active():
            raise error
    with pytest.raises(KeyError), open_device(0).active():
        raise KeyError


def test_a_capture_that_fails_leaves_plain_calls(gpu, monkeypatch, logged):
    backend = CudaBackend(0, "float32", ["graphs"])
    end_capture = type(backend.device.stream).end_capture

    def refuse(stream):
        end_capture(stream)
        raise RuntimeError("not permitted")

    monkeypatch.setattr(type(backend.device.stream), "end_capture", refuse)
    monkeypatch.setattr(backend.device, "_warned", False)
    text = (
        "force_backward: true\n" + source("x", 2, 4, 6, 6) + conv("x", "y", 4) + in_place("TanH", "y") + pool("y", "z")
    )
    net, reference = build(text, backend=backend), build(text, backend=exact())
    for seed in range(3):
        assert_close(run(net, seed), run(reference, seed))
    assert logged.text.count("cannot be a CUDA graph (not permitted)") == 1


@pytest.mark.skipif(not (importlib.util.find_spec("cudnn") and shutil.which("g++")), reason="needs cuDNN and g++")
def test_the_wheels_cudnn_is_loaded_whatever_the_machine_has_and_pytorch_is_not():
    stale = 'extern "C" long cudnnGetVersion() { return 8907; }'
    subprocess.run(["g++", "-x", "c++", "-shared", "-", "-o", "libcudnn.so"], input=stale, text=True, check=True)
    for name in "libcudnn.so.9", "libcudnn_graph.so.9", "libcudnn_heuristic.so.9":
        shutil.copy("libcudnn.so", name)
    write("torch.py", "raise SystemExit('PyTorch was imported')")
    script = """if True:
        import os, sys
        from netrun.backends.cuda import driver
        cudnn = driver.load_libraries()[1]
        cudnn.pygraph(io_data_type=cudnn.data_type.FLOAT, sm_version=90).tensor(dim=[1], stride=[1])
        assert cudnn.backend_version() > 90000 and "torch" not in sys.modules
        assert os.getcwd() in os.environ["LD_LIBRARY_PATH"] and os.getcwd() not in open("/proc/self/maps").read()
        print(os.environ["CUDNN_FRONTEND_CUDART_LIB_NAME"])"""
    path = os.pathsep.join([str(Path.cwd()), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])])
    assert "site-packages/nvidia/" in call(sys.executable, "-c", script, LD_LIBRARY_PATH=path)
