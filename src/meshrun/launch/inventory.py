"""What an interpreter has installed: `python inventory.py PACKAGE...` prints it as JSON.

With no package named, it lists them all.
It uses only the standard library, and imports none of the packages.
"""

import json
import platform
import re
import sys
from contextlib import suppress
from importlib import metadata


def inventory(packages: "list[str]") -> "dict[str, dict[str, str]]":
    versions, libtpu = {"python": platform.python_version()}, {}
    found = (re.sub(r"[-_.]+", "-", each.name or "").lower() for each in metadata.distributions())
    for name in packages or sorted(set(found) - {""}):
        with suppress(metadata.PackageNotFoundError):
            about = metadata.metadata(name)
            versions[name] = about["Version"]
            for requirement in about.get_all("Requires-Dist") or []:
                if requirement.startswith("libtpu=="):
                    libtpu[name] = requirement.partition("==")[2].partition(";")[0].strip()
    return {"versions": versions, "libtpu": libtpu}


if __name__ == "__main__":
    print(json.dumps(inventory(sys.argv[1:])))
