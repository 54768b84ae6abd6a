"""Writes a folder that stands in for a built Caffe, for `netrun caffe-root`."""

import sys
from pathlib import Path

from netrun import system
from netrun.errors import FileError
from netrun.formats.files import PathLike, accessing
from netrun.formats.outputs import write_whole

# Each program in build/, and the netrun command that it is.
PROGRAMS = {
    "tools/caffe": "",
    "tools/compute_image_mean": "compute_image_mean",
    "tools/convert_imageset": "convert_imageset",
    "tools/extract_features": "extract_features",
    "tools/upgrade_net_proto_binary": "upgrade",
    "tools/upgrade_net_proto_text": "upgrade",
    "tools/upgrade_solver_proto_text": "upgrade",
    "examples/cifar10/convert_cifar_data": "convert_cifar_data",
    "examples/cpp_classification/classification": "classification",
    "examples/mnist/convert_mnist_data": "convert_mnist_data",
    "examples/siamese/convert_mnist_siamese_data": "convert_mnist_siamese_data",
}
_MARK = "Written by `netrun caffe-root`, which replaces only files that have this line."
_INSTALL = f"# {_MARK}\nimport netrun.alias\n\nnetrun.alias.install()\n"
# In a checkout, Caffe's __init__.py starts by importing pycaffe.py, and a package of that name goes before the module.
_INSTALL_IN_CHECKOUT = f"{_INSTALL}\nimport sys\n\nimport netrun.pycaffe\n\nsys.modules[__name__] = netrun.pycaffe\n"


def write_root(folder: PathLike) -> None:
    """Write python/caffe and the programs in build. If another's file is in the way, nothing is written."""
    package, files = Path(folder, "python/caffe"), dict[Path, str]()
    with accessing(folder, "write in"):
        if (package / "pycaffe.py").exists() and _is_foreign(package / "__init__.py"):
            files[package / "pycaffe/__init__.py"] = _INSTALL_IN_CHECKOUT
        else:
            files[package / "__init__.py"] = _INSTALL
        for program, name in PROGRAMS.items():
            script = system.launch_script([sys.executable, "-m", "netrun", *name.split()], _MARK)
            for suffix in system.SCRIPT_SUFFIXES:
                files[Path(folder, "build", program + suffix)] = script
        if foreign := [str(path) for path in files if _is_foreign(path)]:
            raise FileError(f"netrun did not write {', '.join(foreign)}; move that away, or choose another folder")
        for parent in {path.parent for path in files}:
            parent.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            write_whole(path, text.encode(errors="surrogateescape"))
            if text.startswith("#!"):
                mode = path.stat().st_mode
                path.chmod(mode | (mode & 0o444) >> 2)  # whoever may read it may run it


def _is_foreign(path: Path) -> bool:
    return path.is_symlink() or (path.exists() and not (path.is_file() and _MARK.encode() in path.read_bytes()))
