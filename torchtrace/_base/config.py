"""The limits on capture, and whether graphs are timed."""

import dataclasses
import sys

from torchtrace import _C


@dataclasses.dataclass
class Config:
    """Past a limit, the frame runs eagerly with one warning; under `nopython` it is a `GraphBreakError`.

    `recompile_limit` counts for each optimized function or resume point, `instruction_limit` for each
    trace, and `node_limit` for each graph. `time_graphs` is no limit: it fills `Stub.seconds` and reports.

        torchtrace.config.recompile_limit = 64
    """

    recompile_limit: int = 32
    instruction_limit: int = 20_000_000
    node_limit: int = 200_000
    inline_depth_limit: int = 256
    time_graphs: bool = False

    def __setattr__(self, name: str, value: object) -> None:
        if name not in self.__dataclass_fields__:
            known = ", ".join(self.__dataclass_fields__)
            raise AttributeError(f"torchtrace.config has no field {name!r}; it has {known}")
        if name == "time_graphs":
            if not isinstance(value, bool):
                raise TypeError(f"torchtrace.config.time_graphs must be True or False, not {value!r}")
            _C.set_timing(value)
        elif not isinstance(value, int) or isinstance(value, bool):
            raise TypeError(f"torchtrace.config.{name} must be an int, not {value!r}")
        if not 0 <= value <= sys.maxsize:
            raise ValueError(f"torchtrace.config.{name} must be from 0 to sys.maxsize, not {value}")
        super().__setattr__(name, value)


config = Config()
