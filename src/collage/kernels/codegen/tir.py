"""TVM's tensor IR, and the way from it to an object file."""

import tempfile
from collections.abc import Iterable, Sequence
from typing import Any

from collage.plan.machine import Isa
from collage.workarounds import hidden_module

with hidden_module("torch"):  # TVM would load it if installed, for seconds in each worker.
    import tvm
    from tvm import tirx

__all__ = ["object_file", "tirx", "tvm"]

# Those that an instruction set's `llvm_cpu` lacks.
_LLVM_FEATURES = {
    "amx_tile": "+amx-tile",
    "amx_bf16": "+amx-bf16",
    "amx_int8": "+amx-int8",
    "avx512_vnni": "+avx512vnni",
    "avx_vnni": "+avxvnni",
    "asimddp": "+dotprod",
}
# The loops are unrolled and vectorised as written; more only bloats them.
_KEEP_LOOPS = ["-unroll-runtime:bool=0", "-vectorize-loops:bool=0", "-vectorize-slp:bool=0"]


def object_file(
    symbol: str, parameters: Sequence[Any], body: Any, isa: Isa, helpers: Iterable[str] = ()
) -> bytes:
    """A C function that needs no part of TVM to run. `helpers` are functions in LLVM's IR."""
    for helper in helpers:
        body = tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(helper), body)
    triple = f"{isa.architecture}-linux-gnu"
    features = [_LLVM_FEATURES[name] for name in isa.features if name in _LLVM_FEATURES]
    features += ["+prfchw"] * (isa.architecture == "x86_64")  # Haswell takes it for a no-op.
    target = tvm.target.Target(
        {"kind": "llvm", "mtriple": triple, "mcpu": isa.llvm_cpu, "opt-level": 2}
        | {"mattr": features, "cl-opt": _KEEP_LOOPS}
    )
    function = tirx.PrimFunc(parameters, body, tvm.ir.PrimType("int32"))
    function = function.with_attr({"global_symbol": symbol, "target": target})
    module = tvm.get_global_func("target.build.llvm")(tvm.IRModule({symbol: function}), target)
    with tempfile.NamedTemporaryFile(suffix=".o") as file:
        module.write_to_file(file.name, "o")
        return file.read()
