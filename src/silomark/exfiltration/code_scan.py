"""Lists what Python source could do beyond computing. It reads the code, and never runs it."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from silomark.errors import FileError
from silomark.exfiltration.findings import Finding
from silomark.files import read_bounded

_MAX_SOURCE_BYTES = 16 << 20
_KINDS = {
    "network": r"(socket|ssl|http|urllib3?|requests|httpx|aiohttp|ftplib|smtplib|xmlrpc|grpc|zmq"
    r"|websockets?|paramiko|boto3|wandb|mlflow|huggingface_hub|webbrowser|torch\.hub"
    r"|torch\.distributed|torch\.utils\.model_zoo|asyncio\.(open_connection|start_server))(\..*)?"
    r"|.*\.(from_pretrained|push_to_hub|sendall|sendto)",
    "process": r"(subprocess|multiprocessing|pty|ctypes|cffi|torch\.utils\.cpp_extension)(\..*)?"
    r"|os\.(system|popen|exec\w+|spawn\w+|posix_spawnp?|forkp?t?y?|kill|startfile)"
    r"|asyncio\.create_subprocess_\w+",
    "file": r"open|print|(io|os|codecs|gzip|bz2|lzma)\.(open|fdopen|write|remove|unlink|rename)"
    r"|(shutil|tempfile|sqlite3|shelve|zipfile|tarfile|logging|mmap|h5py)\..*"
    r"|(torch|numpy|joblib|pickle|json)\.(save\w*|load|loadtxt|dump|memmap|fromfile)"
    r"|.*\.(open|tofile|save_file|(read|write)_\w+|to_(csv|pickle|parquet|json|excel|sql))",
    "hidden code": r"eval|exec|compile|__import__|globals|(importlib|runpy|marshal|builtins)\..*"
    r"|pickle\.loads",
}


def _dotted(node: ast.expr, aliases: dict[str, str]) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value, aliases)}.{node.attr}"
    return aliases.get(node.id, node.id) if isinstance(node, ast.Name) else "…"


def _names(tree: ast.AST) -> Iterator[tuple[int, str, str | None]]:
    """Each name that is used, since one that is only passed on can be called elsewhere."""
    aliases: dict[str, str] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            aliases |= {one.asname: one.name for one in node.names if one.asname}
        elif isinstance(node, ast.ImportFrom):
            aliases |= {one.asname or one.name: f"{node.module}.{one.name}" for one in node.names}
            if node.names[0].name == "*":
                yield node.lineno, f"from {node.module} import *", "hidden code"
    inner = {node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Name | ast.Attribute) and node not in inner:
            yield node.lineno, _dotted(node, aliases), None
        elif isinstance(node, ast.Call) and _dotted(node.func, aliases) == "getattr":
            owner = _dotted(node.args[0], aliases) if node.args else ""
            if owner in ("os", "sys", "builtins", "__builtins__"):
                yield node.lineno, f"getattr on {owner}", "hidden code"


def scan_source(path: Path, shown: str) -> Iterator[Finding]:
    try:
        names = sorted(
            {*_names(ast.parse(read_bounded(path, _MAX_SOURCE_BYTES, "source")))}, key=str
        )
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise FileError(f"{path} is not Python that can be read. Do not run it.") from None
    for line, name, known in sorted(names, key=lambda found: found[0]):
        fitting = (kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, name))
        if kind := known or next(fitting, None):
            yield Finding(kind=kind, where=f"{shown}:{line}", detail=name)
