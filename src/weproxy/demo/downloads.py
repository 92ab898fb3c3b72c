"""Postgres and word vectors from conda-forge, fetched once."""

import asyncio
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Coroutine
from pathlib import Path

import platformdirs
import rattler
from filelock import FileLock
from rattler.package_streaming import download_to_writer, extract
from rich.progress import BarColumn, DownloadColumn, Progress

from weproxy.errors import UserError

_CHANNELS = ["conda-forge"]
_VECTORS = "spacy-model-en_core_web_lg ==3.8.0"


def home() -> Path:
    """Where downloads and the demo's database are kept."""
    if chosen := os.environ.get("WEPROXY_HOME"):
        return Path(chosen).absolute()
    # Postgres refuses to run as root, and no other user can reach into root's home.
    return platformdirs.site_cache_path("weproxy") if os.geteuid() == 0 else platformdirs.user_cache_path("weproxy")


def postgres_programs(major: int | None = None) -> Path:
    """The bin folder of a Postgres with pgvector: an installed one if there is one, else conda-forge's."""
    for folder in _installed_servers():
        if _is_suitable(folder, major):
            return folder

    async def install(prefix: Path) -> None:
        specs = [f"postgresql {major or 18}.*", "pgvector >=0.5"]
        records = await rattler.solve(_CHANNELS, specs, virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, prefix, cache_dir=home() / "packages")

    return _fetched(f"postgres-{major or 18}", install) / "bin"


def word_vectors() -> Path:
    """The folder of spaCy's en_core_web_lg: 342,918 x 300 vectors by Explosion."""

    async def download(folder: Path) -> None:
        (record,) = (await rattler.Gateway().query(_CHANNELS, ["noarch"], [_VECTORS], recursive=False))[0][:1]
        with (
            tempfile.NamedTemporaryFile(suffix=".conda", dir=folder.parent) as archive,
            Progress("{task.description}", BarColumn(), DownloadColumn()) as progress,
        ):
            task = progress.add_task("Downloading word vectors", total=record.size)

            class Writer:
                def write(self, chunk: bytes) -> None:
                    progress.advance(task, archive.write(chunk))

            await download_to_writer(rattler.Client(), record.url, Writer())
            archive.flush()
            if extract(Path(archive.name), folder)[0] != record.sha256:
                raise OSError("the download is damaged")

    return _fetched("en_core_web_lg", download)


def _fetched(name: str, fetch: Callable[[Path], Coroutine[None, None, None]]) -> Path:
    folder = home() / name
    complete = folder / ".complete"
    home().mkdir(parents=True, exist_ok=True)
    with FileLock(home() / f"{name}.lock"):
        if not complete.exists():
            shutil.rmtree(folder, ignore_errors=True)
            try:
                asyncio.run(fetch(folder))
            except Exception as error:  # rattler's errors share no base class
                raise UserError(f"cannot fetch {name} from conda-forge: {error}") from error
            complete.touch()
    return folder


def _installed_servers() -> list[Path]:
    on_path = [Path(found).resolve().parent for found in [shutil.which("postgres")] if found]
    return on_path + sorted(
        [*Path("/usr/lib/postgresql").glob("*/bin"), *Path("/usr").glob("pgsql-*/bin")], reverse=True
    )


def _is_suitable(folder: Path, major: int | None) -> bool:
    if not all((folder / program).exists() for program in ("pg_config", "postgres", "initdb")):
        return False
    report = subprocess.run([folder / "pg_config", "--version", "--sharedir"], capture_output=True, text=True)
    if report.returncode:
        return False
    version, shared = report.stdout.splitlines()
    found = int("".join(filter(str.isdigit, version.split()[1][:2])))
    # pgvector ships an upgrade script for every release, so this one is there from 0.5.0 on.
    return (found == major if major else found >= 15) and any(Path(shared, "extension").glob("vector--*0.5.0.sql"))
