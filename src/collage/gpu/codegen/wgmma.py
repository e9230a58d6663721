"""Hopper's warpgroup product, for each width and type. Its operand lists are too long to write."""

WIDTHS = (32, 64, 96, 128, 192, 256)


def wgmma_header() -> str:
    types = {"half": "f16", "bfloat16": "bf16"}
    from_shared = (_wgmma(width, *own, False) for width in WIDTHS for own in types.items())
    return "".join([*from_shared, *(_wgmma(width, "bfloat16", "bf16", True) for width in WIDTHS)])


def _wgmma(width: int, element: str, ptx_type: str, is_in_registers: bool) -> str:
    """sums += a x b, where b is in shared memory, and a is there too or in four registers."""
    count = width // 2
    numbers = [f"%{number}" for number in range(count + 5)]
    sums = ", ".join(f'"+f"(sums[{i}])' for i in range(count))
    parameter, a, inputs, transposes = "Descriptor a", numbers[count + 1], '"l"(a)', "0, 0"
    if is_in_registers:
        parameter, a = "const unsigned (&a)[4]", f"{{{', '.join(numbers[count + 1 :])}}}"
        inputs, transposes = ", ".join(f'"r"(a[{i}])' for i in range(4)), "0"
    return f"""
inline void wgmma({element}, float (&sums)[{count}], {parameter}, Descriptor b) {{
  asm volatile("wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{ptx_type}.{ptx_type} "
               "{{{", ".join(numbers[:count])}}}, {a}, %{count}, 1, 1, 1, {transposes};"
               : {sums} : "l"(b), {inputs});
}}"""
