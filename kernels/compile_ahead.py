"""Compiles every kernel configuration for a GPU that need not be present, and checks what the results use.

    python kernels/compile_ahead.py build 90 OUT    writes a cubin per configuration, and OUT/kernels.json
    python kernels/compile_ahead.py check OUT       fails on a spill, or on more shared memory than the chip has

The ops are called as the engine calls them, and each launch is compiled instead of run. So the tiles, argument types
and alignment hints are exactly those of a real run.
"""

import itertools
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from nacre_kernels import add_norm, crop, mlp, opg, prefix_attention

SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # the most that one block may ask for
DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class AbsentDriver:
    """Just enough of a driver for Triton to specialise a launch."""

    def __init__(self, arch: int) -> None:
        self.target = GPUTarget("cuda", arch, 32)

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0


def launch_attention(dtype: torch.dtype) -> Iterator[str]:
    # tokens, prefix length, head width, queries, which inputs are paired
    cases = [(197, 0, 64, 197, ""), (197, 4, 64, 197, "prefix"), (197, 4, 64, 1, "qkv"), (202, 0, 64, 202, "qkv")]
    cases += [(257, 20, 64, 257, ""), (577, 5, 64, 577, ""), (197, 5, 32, 197, ""), (197, 5, 128, 197, "")]
    for tokens, length, head, queries, paired in cases:
        qkv = torch.empty(2, tokens, 36 * head, dtype=dtype)
        prefix = torch.empty(1, length, 24 * head, dtype=dtype) if length else None
        old = qkv if paired == "qkv" else None, prefix if paired else None
        out, _, lse = prefix_attention.forward_op(qkv, prefix, *old, 12, queries)
        prefix_attention.backward_op(out, qkv, prefix, out, lse, paired != "prefix")
        yield f"{tokens} tokens, prefix {length}, head {head}, {queries} queries, paired: {paired or 'no'}"


def launch_add_norm(dtype: torch.dtype) -> Iterator[str]:
    for width, (halves, prompted) in itertools.product((192, 768, 1024), [(1, False), (2, False), (2, True)]):
        rows, moments = [torch.empty(1, 202, width, dtype=dtype)] * halves, [torch.empty(1, 202, 2)] * halves
        prompts = [torch.empty(1, 5, width)] * halves * prompted
        add_norm.forward_op([half.float() for half in rows], [], [], [], [], prompts, None, 1e-6, dtype, False, False)
        add_norm.forward_op(rows, [], moments, [], rows, [], None, 1e-6, dtype, True, False)
        for drift, pooled in [(False, None), (True, None), (True, rows[0])][: 1 if halves == 1 else 3]:
            *_, total, sums = add_norm.forward_op(
                rows, rows, moments, rows, rows, prompts, pooled, 1e-6, dtype, False, drift
            )
            add_norm.backward_op([rows[0], rows[0], *[total, sums] * drift], rows[0], moments[0], 5 * prompted)
        yield f"width {width}, {halves} halves, prompts: {prompted}"


def launch_mlp(dtype: torch.dtype) -> Iterator[str]:
    for width, tokens in [(192, 788), (768, 788), (768, 2)]:
        x, up = torch.empty(1, tokens, width, dtype=dtype), torch.empty(4 * width + 64, width, dtype=dtype)
        bias = torch.empty(len(up), dtype=dtype)
        mlp.forward_op([x], up, bias, [torch.empty(1, tokens, 2)], torch.empty(64), False)
        for halves, keep in [(1, False), (1, True), (2, True)]:
            _, slope = mlp.forward_op([x] * halves, up[:-64], bias[:-64], [], None, keep)
        mlp.backward_op(x, up[:-64], slope)
        yield f"width {width}, {tokens} rows"


def launch_opg(dtype: torch.dtype) -> Iterator[str]:
    for count, width, extra in [(1, 768, 0.0), (2, 768, 1.0), (12, 192, 1.0), (12, 768, 1.0), (24, 1024, 1.0)]:
        parts, weights = [torch.empty(1, 202, width, dtype=dtype)] * count, [1.0, extra, extra]
        loss, *sums = opg.forward_op(parts, *weights)
        opg.backward_op(loss.sum(1), parts if extra else [], *sums, count, weights)
        yield f"{count} parts, width {width}, patch and point: {bool(extra)}"


def launch_crop(dtype: torch.dtype) -> Iterator[str]:
    for bicubic in (False, True):
        pixels, crops = torch.empty(16, dtype=torch.uint8), torch.empty(2, len(crop.FIELDS), dtype=torch.int64)
        crop.launch(pixels, crops, [0.5] * 3, [0.5] * 3, 224, bicubic, dtype)
        yield f"bicubic: {bicubic}"


LAUNCHERS = (launch_attention, launch_add_norm, launch_mlp, launch_opg, launch_crop)


def build(arch: int, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    driver, compiled, records = AbsentDriver(arch), [], []

    def compile_instead(*, fn: Any, compile: dict[str, Any], **_: Any) -> bool:
        source = ASTSource(fn.jit_function, compile["signature"], compile["constants"], compile["configs"][0])
        options = json.loads(compile["specialization_data"])["options"]
        options = {name: options[name] for name in ("num_warps", "num_stages", "maxnreg")}
        compiled.append((f"{fn.module.rpartition('.')[2]}.{fn.name}", triton.compile(source, driver.target, options)))
        return True

    triton.runtime.driver.set_active(driver)
    triton.knobs.runtime.jit_cache_hook = compile_instead
    for launcher, dtype in itertools.product(LAUNCHERS, DTYPES):
        for case in launcher(dtype):
            while compiled:
                name, kernel = compiled.pop(0)
                cubin = out / f"{len(records):03}-{name}.cubin"
                cubin.write_bytes(kernel.asm["cubin"])
                records.append({"cubin": cubin.name, "case": f"{dtype}, {case}", "shared": kernel.metadata.shared})
    (out / "kernels.json").write_text(json.dumps({"arch": arch, "kernels": records}, indent=1))


def check(out: Path) -> int:
    built, failures = json.loads((out / "kernels.json").read_text()), 0
    for kernel in built["kernels"]:
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", out / kernel["cubin"]]
        usage = {key: int(n) for key, n in re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True))}
        spilled, shared = usage["STACK"] + usage["LOCAL"], kernel["shared"]
        failed = spilled > 0 or shared > SHARED_MEMORY[built["arch"]]
        failures += failed
        print(
            f"{'FAIL' if failed else 'ok  '} {kernel['cubin']} ({kernel['case']}): "
            f"{usage['REG']} registers, {spilled} bytes spilled, {shared} bytes shared"
        )
    print(f"sm_{built['arch']}: {failures} of {len(built['kernels'])} kernels spill or exceed the shared memory")
    return 1 if failures or not built["kernels"] else 0


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["build", arch, folder]:
            build(int(arch), Path(folder))
        case ["check", folder]:
            sys.exit(check(Path(folder)))
        case _:
            sys.exit(__doc__)
