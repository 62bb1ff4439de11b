"""Finds the benchmarks beside this file, and runs each where its docstring says.

"Needs no RDMA device" runs a script natively. Any other runs in the lab, with the options
`--count-instructions`, `--cpus N` and `--memory N` if its docstring has them in backquotes, and
not after "without".
"""

from __future__ import annotations

import argparse
import ast
import compileall
import re
import subprocess
import sys
from pathlib import Path

from _support import BUILT, FOLDER, ROOT

_LAB_OPTION = re.compile(r"(?<!without )`(--count-instructions|--(?:cpus|memory) \d+)`")
_SECONDS_FOR_ONE = 900


def find() -> dict[str, str]:
    """The docstring of each benchmark, by name."""
    scripts = sorted(FOLDER.glob("[!_]*.py"))
    return {path.stem: ast.get_docstring(ast.parse(path.read_text())) or "\n" for path in scripts}


def command_for(name: str, docstring: str) -> list[str]:
    script = [sys.executable, str(FOLDER / f"{name}.py")]
    text = " ".join(docstring.split())
    if "needs no rdma device" in text.lower():
        return script
    options = " ".join(dict.fromkeys(_LAB_OPTION.findall(text))).split()
    lab = [sys.executable, "-m", "rdmapy", "lab", "run", "--timeout", str(_SECONDS_FOR_ONE)]
    return [*lab, *options, "--", *script]


def build() -> None:
    """Natively, since the guest is slow and forgets what it writes."""
    BUILT.mkdir(parents=True, exist_ok=True)
    compileall.compile_dir(FOLDER, quiet=1)
    for output, flags in (("null_provider.so", ["-shared", "-fPIC"]), ("write_in_c", [])):
        source = FOLDER / f"{Path(output).stem}.c"
        compiler = ["gcc", "-O2", "-Wall", *flags, "-o", str(BUILT / output), str(source)]
        subprocess.run([*compiler, "-libverbs", "-ldl"], check=True)


def main() -> None:
    benchmarks = find()
    parser = argparse.ArgumentParser(prog="tools/bench", description="Run the benchmarks.")
    parser.add_argument("--list", action="store_true", help="only name them")
    parser.add_argument("name", nargs="?", choices=benchmarks, help="the one to run")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="its own arguments")
    options = parser.parse_args()
    if options.list:
        for name, docstring in benchmarks.items():
            print(f"{name:14}{docstring.splitlines()[0]}")
        return
    build()
    failed = []
    for name in [options.name] if options.name else benchmarks:
        print(f"\n## {name}: {benchmarks[name].splitlines()[0]}\n", flush=True)
        command = [*command_for(name, benchmarks[name]), *options.arguments]
        if subprocess.run(command, cwd=ROOT, stdin=subprocess.DEVNULL).returncode:
            failed.append(name)
    if failed:
        raise SystemExit(f"\nThese did not run to their end: {', '.join(failed)}")


if __name__ == "__main__":
    main()
