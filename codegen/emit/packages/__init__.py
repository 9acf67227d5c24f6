"""Links a model's objects into the files that each platform's users need."""

from collections.abc import Callable

from qcompile.codegen.emit.packages import firmware, hosted, web
from qcompile.codegen.emit.packages.base import Package, Parts

__all__ = ["PACKAGERS", "Package", "Parts"]

PACKAGERS: dict[str, Callable[[Parts], Package]] = {
    "linux": hosted.for_desktop,
    "macos": hosted.for_desktop,
    "windows": hosted.for_desktop,
    "android": hosted.for_android,
    "bare-metal": firmware.for_microcontroller,
    "web": web.for_web,
}
