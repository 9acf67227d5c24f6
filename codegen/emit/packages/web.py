"""The package for browsers and Node: one .wasm, its ES module, and a page that runs it."""

from qcompile.codegen.emit.linker import RUNTIME_SYMBOLS
from qcompile.codegen.emit.packages.base import Package, Parts


def for_web(parts: Parts) -> Package:
    toolchain = parts.toolchain
    exports = [f"-Wl,--export={symbol}" for symbol in (*RUNTIME_SYMBOLS, "__heap_base")]
    inputs = [toolchain.tool("web.c"), *parts.objects()]
    library = toolchain.link("model.wasm", "-Wl,--no-entry", *exports, *inputs)
    others = [parts.copied(f"web/{file}") for file in ("model.mjs", "model.d.mts", "index.html")]
    return Package(library, parts.copied("web/run.mjs"), others, parts.size_of(library))
