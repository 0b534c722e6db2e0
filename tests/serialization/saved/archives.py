"""The archives of runs that each release saved."""

import tarfile
from pathlib import Path

ARCHIVES = sorted(Path(__file__).parent.glob("release-*.tar.xz"))


def extract_archive(archive_path, output_directory):
    with tarfile.open(archive_path) as archive:
        archive.extractall(output_directory, filter="data")
    return Path(output_directory)
