"""Kernels that Collage writes and TVM compiles. TVM is imported only when they are needed."""

import sys
from collections.abc import Mapping
from functools import cache

from collage.backends.families import FamilyBackend
from collage.errors import InputError
from collage.kernels import library
from collage.kernels.abi import Code, Routine
from collage.kernels.family import Family
from collage.runtime.manifest import installed_version


@cache
def _families() -> Mapping[str, Family]:
    if installed_version(Tvm.distribution) is None:
        raise InputError("The tvm backend needs TVM to offer kernels: pip install apache-tvm.")
    from collage.kernels.families import FAMILIES

    return {family.label: family for family in FAMILIES}


class Tvm(FamilyBackend):
    distribution = "apache-tvm"

    def unavailable(self) -> str | None:
        if sys.platform != "linux" or not self.target.instructions.architecture:
            return "kernels are generated for Linux on x86-64 and aarch64 only"
        if library.c_compiler() is None:
            return "no C compiler was found to link its kernels: install gcc or clang, or set CC"
        return super().unavailable()

    def families(self) -> Mapping[str, Family]:
        return _families()

    def symbol(self, code: Code) -> str:
        return library.symbol_of(code, self.target)

    def compile(self, code: Code) -> bytes:
        from collage.kernels.codegen.builder import Builder

        assert not isinstance(code.kernel, Routine)
        builder = Builder(self.target.instructions, self.target.threads, code.signature)
        code.kernel.emit(builder)
        return builder.compile(self.symbol(code))
