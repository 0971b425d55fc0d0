"""What gets installed, what gets imported, and in which direction."""

import ast
import functools
import graphlib
import os
import pathlib
import re
import shutil
import subprocess
import sys
import venv

import pytest

ROOT = pathlib.Path(__file__).parents[1]
FOLDERS = ("meta", "lowering", "ep_ops")  # each may import itself and those before it


def sources(folder):
    for parent, _, names in os.walk(ROOT / folder):  # which does not follow the two links
        yield from (pathlib.Path(parent, name) for name in names if name.endswith(".py"))


def layer_of(module):
    first, second, *_ = [*module.split("."), ""]
    if first in ("meta", "lowering", "bench", "tests"):
        return len(FOLDERS)  # never right: the first two install under ep_ops, and the others not at all
    return -1 if first != "ep_ops" else FOLDERS.index(second if second in FOLDERS[:2] else "ep_ops")


def imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", FOLDERS)
def test_imports_run_one_way(folder):
    assert [layer_of(name) for name in imports("from ep_ops import nn, meta\nimport ep_ops.lowering.cpu")] == [2, 0, 1]
    upward = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in sources(folder)
        for name in imports(path.read_text())
        if layer_of(name) > FOLDERS.index(folder)
    ]
    assert upward == []


def modules():
    """Each module's name, and its source."""
    for folder in FOLDERS:
        for path in sources(folder):
            parts = [part for part in path.relative_to(ROOT).with_suffix("").parts if part != "__init__"]
            yield ".".join(parts if folder == "ep_ops" else ["ep_ops", *parts]), path.read_text()


def import_graph(texts):
    """Imports inside functions count too. A name that is no module stands for the module that it comes from."""
    graph = {}
    for module, text in texts.items():
        names = {name if name in texts else name.rpartition(".")[0] for name in imports(text)}
        graph[module] = names & texts.keys()
    return graph


def test_no_import_cycle():
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(import_graph({"a": "from b import f", "b": "def f():\n import a"})).prepare()
    graph = import_graph(dict(modules()))
    assert "ep_ops._weights.fp8" in graph["ep_ops._experts"]
    graphlib.TopologicalSorter(graph).prepare()


def test_the_reference_imports_no_other_backends_code():
    allowed = ("ep_ops.meta", *(f"ep_ops.lowering.{name}" for name in ("reference", "registry", "target", "values")))
    graph = import_graph(dict(modules()))
    used = {name for module in graph if module.startswith("ep_ops.lowering.reference") for name in graph[module]}
    assert used and [name for name in used if not name.startswith(allowed)] == []


def test_private_names_of_torch_stay_in_their_modules():
    private = re.compile(
        r"\b(?:torch|dist|triton)(?:\.\w+)*\._(?!_|check\b|assert_async\b|default\b)\w+|\._(?:schema|opname)\b"
    )
    users = {name for name, text in modules() if private.search(text) and not name.startswith("ep_ops.testing")}
    assert {name for name in users if not name.startswith("ep_ops.lowering.torch_private.")} == {
        "ep_ops._weights.base",  # tensor subclasses
        "ep_ops.lowering.transport.groups",
        "ep_ops.lowering.transport.one_sided.symmetric_memory",
    }


def test_every_package_is_listed_for_the_wheel():
    listed = (ROOT / "pyproject.toml").read_text()
    packages = {".".join(path.parent.relative_to(ROOT).parts) for folder in FOLDERS for path in sources(folder)}
    assert [name for name in packages if f'"ep_ops.{name}"' not in listed and f'"{name}"' not in listed] == []


def run(*command, cwd, **environment):
    done = subprocess.run(
        command, cwd=cwd, env={**os.environ, **environment}, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.versions
def test_importing_and_eager_use_load_no_compiler():
    program = """
import sys, torch, ep_ops
for activation in ('swiglu', 'geglu', torch.nn.GLU()):
    ep_ops.nn.MoE(8, 4, 4, 2, activation=activation)(torch.randn(3, 8)).sum().backward()
heavy = ("torch._inductor", "torch._dynamo", "torch.distributed.tensor", "ep_ops.lowering.triton", "transformers")
print([name for name in heavy if name in sys.modules])
"""
    assert run(sys.executable, "-W", "error::UserWarning", "-c", program, cwd=ROOT) == "[]\n"


@pytest.mark.slow
@pytest.mark.parametrize("through", ["wheel", "git"])
def test_an_install_into_an_empty_environment_runs_the_job(tmp_path, through):
    project, python = tmp_path / "project", tmp_path / "venv/bin/python"
    for name in FOLDERS:
        shutil.copytree(ROOT / name, project / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, project)
    outside = functools.partial(run, cwd=tmp_path, PYTHONPATH="", EP_OPS_CACHE_DIR=str(tmp_path / "kernels"))
    pip = (sys.executable, "-m", "pip")
    if through == "wheel":
        outside(*pip, "wheel", "--no-deps", "-w", tmp_path, project)
        (source,) = tmp_path.glob("*.whl")
    else:
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        for command in (("init",), ("add", "."), (*identity, "commit", "-m", "All")):
            run("git", *command, cwd=project)
        source = f"git+{project.as_uri()}"
    venv.create(python.parents[1])
    # The constraint adds no package. It picks the torch that pip has already fetched for development.
    outside(*pip, "--python", python, "install", "--no-compile", "-c", ROOT / "requirements/torch.txt", source)
    shutil.rmtree(project)

    (package,) = tmp_path.glob("venv/lib/*/site-packages/ep_ops")
    assert [name for name in ("meta", "lowering", "bench", "tests") if (package.parent / name).exists()] == []
    assert sorted(os.listdir(package / "lowering/cpu/csrc")) == sorted(os.listdir(ROOT / "lowering/cpu/csrc"))
    (tmp_path / "text").write_text("Some text, whose encoding a dependency detects.\n" * 20)
    job = ("-m", "ep_ops", "train", "--device", "cpu", "--eager", "--steps", "2", "--data", "text")
    output = outside(python, *job)
    assert "step 2/2" in output and "compiled C++" in output and list(tmp_path.glob("kernels/kernels-*.so"))
    shutil.rmtree(python.parents[1])  # pytest keeps its last folders, and torch may take gigabytes
