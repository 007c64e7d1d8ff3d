"""The whole-number flags that the script has: among them its batch size and accumulation.

Importable without torch.
"""

from ..runtime.patching import Patcher
from .command_line import command_line_flags
from .flag import Flag
from .names import counts_micro_batches, counts_samples, is_batch_setting
from .parsers import on_parsed
from .variables import on_variables


class ScriptFlags:
    """Fills as the script parses its arguments."""

    def __init__(self, patcher: Patcher) -> None:
        self._given = command_line_flags()
        self._parsed: dict[str, Flag] = {}
        self._variables: dict[str, Flag] = {}
        on_parsed(patcher, self._note_parsed)
        on_variables(patcher, is_batch_setting, self._note_variables)

    def values(self) -> dict[str, int]:
        return {flag.name: flag.value for flag in self._flags()}

    def prefixes(self) -> dict[str, str]:
        """What precedes the value on a command line, for the flags that may size a batch."""
        flags = (flag for flag in self._flags() if is_batch_setting(flag.name))
        return {flag.name: flag.prefix for flag in flags if flag.prefix}

    def _note_parsed(self, flags: list[Flag]) -> None:
        self._parsed |= {flag.name: flag for flag in flags}

    def _note_variables(self, flags: list[Flag]) -> None:
        # The earliest value is the flag's: a script may go on to divide it among the ranks.
        self._variables = {flag.name: flag for flag in flags} | self._variables

    def _flags(self) -> list[Flag]:
        parsed = list(self._parsed.values())
        found = [flag for flag in parsed if type(flag.value) is int]
        # A process that `mp.spawn` starts gets its command line only after we have started.
        for flag in self._given or command_line_flags():
            # Nine digits hold any count, where a longer number may be a key.
            is_count = flag.value.isdecimal() and len(flag.value) <= 9
            if is_count and not any(each.answers_to(flag.name) for each in parsed):
                found.append(flag._replace(value=int(flag.value)))
        names = [flag.name for flag in found]
        if not (any(map(counts_samples, names)) and any(map(counts_micro_batches, names))):
            found += [flag for flag in self._variables.values() if flag.name not in names]
        return found
