"""The TVM schedules that order a convolution's register tiles."""

from qcompile.codegen.schedules.nest import ScheduleError
from qcompile.codegen.schedules.standard import Layer, Schedule, ScheduleFunction, default_schedule

__all__ = ["Layer", "Schedule", "ScheduleError", "ScheduleFunction", "default_schedule"]
