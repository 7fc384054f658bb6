import importlib.metadata
import json
import re
import subprocess
from pathlib import Path

import narrowcast as nc
from narrowcast import _core
from support import python, run_program


def test_the_core_and_the_package_have_one_version():
    assert nc.__version__ == importlib.metadata.version("narrowcast")


def test_numpy_users_never_import_pytorch():
    run_program("""
        import sys, numpy as np, narrowcast as nc
        x = nc.quantize(np.ones((2, 32)), "mxfp4", "stochastic")
        assert (nc.matmul(x, nc.encode(x, "mxfp8").T) == 32).all()
        assert "torch" not in sys.modules
    """)


def test_the_module_does_not_link_libtorch():
    libraries = subprocess.check_output(["ldd", _core.__file__], text=True)
    assert "libc." in libraries
    assert "libtorch" not in libraries
    assert "libc10" not in libraries


def test_the_stub_matches_the_module():
    stub = (Path(nc.__file__).parent / "_core.pyi").read_text()
    classes = [value for value in vars(_core).values() if isinstance(value, type)]
    names = [name for owner in (_core, *classes) for name in vars(owner) if name[0] != "_"]
    declared = re.findall(r"^ *(?:def |class )?(\w+)(?:\(|:| =)", stub, re.MULTILINE)
    assert set(names) - set(declared) == set()


def test_the_command_line_trains(tmp_path):
    arguments = ["train", "--steps", 2, "--recipe", "mxfp8", "--json"]
    lines = python("-m", "narrowcast", *arguments, cwd=tmp_path).stdout.splitlines()
    assert [json.loads(line).get("step") for line in lines] == [1, 2, None]


def test_the_command_line_reports_wrong_usage(tmp_path):
    done = python("-m", "narrowcast", "train", "--recipe", "mxfp9", cwd=tmp_path, status=2)
    assert "mxfp9" in done.stderr
