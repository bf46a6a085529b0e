"""What an installed copy needs: its data files, its extras' names, and no folder to write to."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from deepspike.errors import InputError, import_extra
from deepspike.files import cache_folder

ROOT = Path(__file__).parents[1]

# Root may write anywhere, so the refusal is put where Numba tries each folder.
WITHOUT_A_CACHE = """
import numba.core.caching
import numpy as np

def refuse(locator):
    raise PermissionError

numba.core.caching._CacheLocator.ensure_cache_path = refuse

import torch
import deepspike as ds

assert ds.nn.IF()(torch.full((2, 1, 4), 0.6)).sum() == 4
assert ds.events.to_frames(np.zeros(3, ds.events.EVENT), (2, 2), 1).sum() == 3
"""


def test_kernels_run_where_no_cache_can_be_written():
    environment = {key: value for key, value in os.environ.items() if key != "NUMBA_CACHE_DIR"}
    done = subprocess.run([sys.executable, "-c", WITHOUT_A_CACHE], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("NUMBA_CACHE_DIR") == 1


def test_the_wheel_holds_every_file_of_the_package():
    packed = {Path(file.distribution_path) for file in WheelBuilder(str(ROOT)).recurse_included_files()}
    kinds = ".py", ".toml", ".html", ".typed"
    assert packed == {file.relative_to(ROOT / "src") for file in ROOT.glob("src/**/*") if file.suffix in kinds}


def test_a_missing_module_is_blamed_on_an_extra_that_installs_it(monkeypatch):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    source = "".join(file.read_text("utf-8") for file in ROOT.glob("src/**/*.py"))
    uses = set(re.findall(r'import_extra\(f?"(\w+)[^"]*", "(\w+)"\)', source))
    assert {extra for _, extra in uses} == extras.keys() - {"dev", "tensorboard", "wandb"}
    for module, extra in uses:
        assert any(requirement.startswith(module) for requirement in extras[extra])
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(InputError, match=f"the {extra} extra"):
            import_extra(module, extra)


def test_a_user_without_a_home_is_told_where_caches_can_go(monkeypatch):
    def no_home():
        raise RuntimeError("Could not determine home directory.")

    monkeypatch.setattr(Path, "home", no_home)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    with pytest.raises(InputError, match="XDG_CACHE_HOME"):
        cache_folder("events")
