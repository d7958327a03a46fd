"""Copies the libraries that asv's site loads from the web into it. Needs npm. Usage: [HTML_FOLDER]"""

import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from functools import cache
from pathlib import Path

# By the file's name in asv's page: its npm package, and its path there.
LIBRARIES = {
    "jquery-3.3.1.min.js": ("jquery@3.3.1", "dist/jquery.min.js"),
    **{
        f"jquery.flot{part}.min.js": ("flot@0.8.3", f"jquery.flot{part}.js")
        for part in ("", ".time", ".selection", ".categories")
    },
    "jquery.flot.orderBars.js": ("flot-orderbars@1.0.0", "js/jquery.flot.orderBars.js"),
    "stupidtable.min.js": ("stupid-table-plugin@1.1.3", "stupidtable.min.js"),
    "md5.min.js": ("blueimp-md5@2.19.0", "js/md5.min.js"),
    "bootstrap.min.js": ("bootstrap@3.1.1", "dist/js/bootstrap.min.js"),
    "bootstrap.min.css": ("bootstrap@3.1.1", "dist/css/bootstrap.min.css"),
}
REMOTE = re.compile(r'(src|href)="https://[^"]*/([^"/]+)" integrity="[^"]*" crossorigin="anonymous"')


@cache
def download(package: str) -> dict[str, bytes]:
    if (npm := shutil.which("npm")) is None:
        sys.exit("npm is not installed, and is needed to fetch the libraries")
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run([npm, "pack", "--ignore-scripts", package], cwd=folder, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"npm could not fetch {package}:\n{done.stderr}")
        with tarfile.open(next(Path(folder).glob("*.tgz"))) as archive:
            return {m.name.partition("/")[2]: file.read() for m in archive if (file := archive.extractfile(m))}


def localize(site: Path) -> None:
    index = site / "index.html"
    if not index.is_file():
        sys.exit(f"{index} is missing. Run `asv publish` first.")
    page = index.read_text()
    for _, name in REMOTE.findall(page):
        if name not in LIBRARIES:
            sys.exit(f"This version of asv loads {name}, which is not in LIBRARIES")
        package, path = LIBRARIES[name]
        (site / name).write_bytes(download(package)[path])
    index.write_text(REMOTE.sub(r'\1="\2"', page))


if __name__ == "__main__":
    localize(Path(sys.argv[1] if sys.argv[1:] else ".asv/html"))
