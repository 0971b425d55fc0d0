"""What the parts have printed, in one file from which a later run goes on."""

import dataclasses
import json
import pathlib
import zipfile

PAGE, LOGS, EARLIER = "report.md", "logs.json", "earlier.zip"
PASSED, FAILED, TIMED_OUT, UNFINISHED = "passed", "FAILED", "TIMED OUT", "unfinished"


@dataclasses.dataclass(frozen=True)
class Part:
    outcome: str
    seconds: float = 0
    stdout: str = ""
    stderr: str = ""
    run: int = 0  # which of ``Results.runs`` gave it, from 1


@dataclasses.dataclass
class Results:
    setup: dict[str, str]  # the GPU's model, the versions and the code, which are the same for every part
    runs: list[str] = dataclasses.field(default_factory=list)  # when each began, and on which card
    parts: dict[str, dict[str, Part]] = dataclasses.field(default_factory=dict)  # by stage and label
    notice: str = ""

    def outcome(self, stage: str, label: str) -> str:
        return self.parts.get(stage, {}).get(label, Part(UNFINISHED)).outcome


def is_mock(device_name: str) -> bool:
    return device_name.startswith("Mock")


def resume(folder: pathlib.Path, setup: dict[str, str], *, fresh: bool) -> Results:
    """The results in ``folder``, if they have this ``setup``. Any others move into an archive."""
    folder.mkdir(parents=True, exist_ok=True)
    if not any((folder / name).exists() for name in (PAGE, LOGS)):
        return Results(setup)
    try:
        earlier = _read(folder / LOGS)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        reason = f"its {LOGS} cannot be read"
    else:
        changed = sorted(name for name in setup | earlier.setup if setup.get(name) != earlier.setup.get(name))
        if not changed and not fresh:
            return earlier
        reason = "--fresh was given" if fresh else f"these have changed: {', '.join(changed)}"
    _archive(folder)
    return Results(setup, notice=f"An earlier report moved into {EARLIER}, because {reason}.")


def _read(path: pathlib.Path) -> Results:
    results = json.loads(path.read_text(encoding="utf-8"))
    parts = {stage: {label: Part(**part) for label, part in each.items()} for stage, each in results["parts"].items()}
    return Results(**results | {"parts": parts})


def _archive(folder: pathlib.Path) -> None:
    """The tuning tables go too, since a sweep adds to the one that it finds."""
    paths = [path for pattern in (PAGE, LOGS, "*-triton-*.json") for path in folder.glob(pattern)]
    with zipfile.ZipFile(folder / EARLIER, "a", zipfile.ZIP_DEFLATED) as archive:
        number = len({name.partition("/")[0] for name in archive.namelist()}) + 1
        for path in paths:
            archive.write(path, f"{number}/{path.name}")
    for path in paths:
        path.unlink()


def save(folder: pathlib.Path, results: Results, page: str) -> None:
    """No file is left half written, whenever the run is killed."""
    for name, text in ((LOGS, json.dumps(dataclasses.asdict(results), indent=1)), (PAGE, page)):
        partial = folder / "partial"
        partial.write_text(text, encoding="utf-8")
        partial.replace(folder / name)
