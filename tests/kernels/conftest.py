"""Targets that have a row for pairing."""

from dataclasses import replace

import pytest

from collage.kernels.codegen.gemm import table
from collage.kernels.codegen.gemm.pairing import PairedUnit
from collage.kernels.codegen.vector import fma
from collage.plan.machine import ISAS
from tests.kernels.harness import emulated, runnable_isas


@pytest.fixture
def wide(monkeypatch):
    if "avx512vnni" in runnable_isas():
        return "avx512vnni"
    isa = emulated("avx512vnni", monkeypatch)
    table.TABLE.append(replace(table.PAIRED, isas=(isa,), unit=PairedUnit(fma), speed=1.4))
    table.TABLE.append(replace(table.micro_kernels(ISAS["avx2"])["float16"], isas=(isa,)))
    return isa


@pytest.fixture(params=["narrow", "wide"])
def pairing_isa(request):
    return request.getfixturevalue("wide") if request.param == "wide" else "avx2"
