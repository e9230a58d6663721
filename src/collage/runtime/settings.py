"""What a caller asks of a session, as plain values that can be compared and pickled.

The caller's own options are never used for a bundle, as they may go on to open other models.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import onnxruntime

from collage.runtime import ort

_THREADS = "intra_op_num_threads"
_FIELDS = (
    *(_THREADS, "inter_op_num_threads", "execution_mode", "execution_order"),
    *("enable_cpu_mem_arena", "enable_mem_pattern", "enable_mem_reuse"),
    *("enable_profiling", "profile_file_prefix", "use_deterministic_compute"),
    *("logid", "log_severity_level", "log_verbosity_level"),
)
# The host cannot list an option's entries. These are the ones about threads and memory.
_ENTRIES = (
    *("session.intra_op.allow_spinning", "session.inter_op.allow_spinning"),
    *("session.intra_op_thread_affinities", "session.force_spinning_stop"),
    *("session.dynamic_block_base", "session.set_denormal_as_zero", "session.use_env_allocators"),
)
_LEAVE_ALL_TO_THE_CPU = {ort.CPU, "AzureExecutionProvider"}

Providers = Sequence[Any] | None  # names, or pairs of a name and its options


@dataclass(frozen=True)
class Settings:
    fields: Mapping[str, Any] = field(default_factory=dict)  # those that are not at their default
    entries: Mapping[str, str] = field(default_factory=dict)
    providers: Providers = None  # None unless one of them is a device that is there
    provider_options: Providers = None

    @staticmethod
    def of(options: Any, providers: Providers, provider_options: Providers) -> "Settings":
        usual, entries = onnxruntime.SessionOptions(), {}
        options = options or usual
        fields = {
            n: getattr(options, n) for n in _FIELDS if getattr(options, n) != getattr(usual, n)
        }
        for key in _ENTRIES:
            with suppress(RuntimeError):  # It is not set.
                entries[key] = options.get_session_config_entry(key)
        return Settings(fields, entries).on(providers, provider_options)

    @staticmethod
    def with_threads(threads: int | None) -> "Settings":
        return Settings({_THREADS: threads} if threads else {})

    @property
    def threads(self) -> int | None:
        return self.fields.get(_THREADS)

    def on(self, providers: Providers, provider_options: Providers) -> "Settings":
        names = {each if isinstance(each, str) else each[0] for each in providers or ()}
        if names.intersection(onnxruntime.get_available_providers()) <= _LEAVE_ALL_TO_THE_CPU:
            providers = provider_options = None
        return replace(self, providers=providers, provider_options=provider_options)

    def applied_to(self, options: Any) -> Any:
        for name, value in self.fields.items():
            setattr(options, name, value)
        for key, entry in self.entries.items():
            options.add_session_config_entry(key, entry)
        return options
