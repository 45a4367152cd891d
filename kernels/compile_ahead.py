"""Compiles every kernel configuration for a GPU that need not be present, and checks what the results use.

    python kernels/compile_ahead.py build 90 OUT    writes a cubin per configuration, and OUT/kernels.json
    python kernels/compile_ahead.py check OUT       fails on a spill, on more shared memory than the chip has, and on
                                                    a 16-bit product without tensor cores or asynchronous loads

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
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from nacre_kernels import add_norm, crop, mlp, opg, prefix_attention


class Chip(NamedTuple):
    shared_kb: int  # the most that one block may ask for
    products: str  # its tensor-core instruction, in PTX
    mlp_loads: str  # the asynchronous load of a descriptor's tile; attention's pointers always take COPY


COPY, TMA = "cp.async.cg", "cp.async.bulk.tensor"
CHIPS = {
    80: Chip(163, "mma.sync", COPY),
    86: Chip(99, "mma.sync", COPY),
    89: Chip(99, "mma.sync", COPY),
    90: Chip(227, "wgmma.mma_async", TMA),
    100: Chip(227, "tcgen05.mma", TMA),
    120: Chip(99, "mma.sync", TMA),
}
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
    cases += [(79, 4, 64, 79, "prefix"), (84, 0, 64, 84, "qkv")]  # --fast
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


def needs(name: str, kernel: Any, dtype: torch.dtype, chip: Chip) -> list[str]:
    """The instructions without which the kernel is slow. Only a loop has later tiles to load meanwhile."""
    source = kernel.asm["ttir"]
    if dtype == torch.float32 or "tt.dot" not in source:
        return []
    return [chip.products, *[chip.mlp_loads if name.startswith("mlp") else COPY] * ("scf.for" in source)]


def build(arch: int, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    driver, compiled, records, seen = AbsentDriver(arch), [], [], set()

    def compile_instead(*, fn: Any, compile: dict[str, Any], **_: Any) -> bool:
        source = ASTSource(fn.jit_function, compile["signature"], compile["constants"], compile["configs"][0])
        options = json.loads(compile["specialization_data"])["options"]
        options = {name: options[name] for name in ("num_warps", "num_stages", "maxnreg", "enable_fp_fusion")}
        compiled.append((f"{fn.module.rpartition('.')[2]}.{fn.name}", triton.compile(source, driver.target, options)))
        return True

    triton.runtime.driver.set_active(driver)
    triton.knobs.runtime.jit_cache_hook = compile_instead
    for launcher, dtype in itertools.product(LAUNCHERS, DTYPES):
        for case in launcher(dtype):
            while compiled:
                name, kernel = compiled.pop(0)
                if kernel.hash in seen:
                    continue
                seen.add(kernel.hash)
                cubin = out / f"{len(records):03}-{name}.cubin"
                cubin.write_bytes(kernel.asm["cubin"])
                cubin.with_suffix(".ptx").write_text(kernel.asm["ptx"])
                records.append({
                    "cubin": cubin.name, "case": f"{dtype}, {case}", "shared": kernel.metadata.shared,
                    "scratch": kernel.metadata.global_scratch_size, "needs": needs(name, kernel, dtype, CHIPS[arch]),
                })  # fmt: skip
    (out / "kernels.json").write_text(json.dumps({"arch": arch, "kernels": records}, indent=1))


def check(out: Path) -> int:
    built, failures = json.loads((out / "kernels.json").read_text()), 0
    for kernel in built["kernels"]:
        cubin, shared = out / kernel["cubin"], kernel["shared"]
        report = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin], text=True
        )
        usage, code = (
            {key: int(n) for key, n in re.findall(r"(\w+):(\d+)", report)},
            cubin.with_suffix(".ptx").read_text(),
        )
        faults, spilled = (
            [f"no {name}" for name in kernel["needs"] if name not in code],
            usage["STACK"] + usage["LOCAL"],
        )
        faults += [f"{spilled} bytes spilled"] * (spilled > 0)
        faults += ["too much shared memory"] * (shared > 1024 * CHIPS[built["arch"]].shared_kb)
        faults += ["needs an allocator"] * (kernel["scratch"] > 0)
        failures += bool(faults)
        facts = ", ".join([f"{usage['REG']} registers", f"{shared} bytes shared", *(faults or kernel["needs"])])
        print(f"{'FAIL' if faults else 'ok  '} {kernel['cubin']} ({kernel['case']}): {facts}")
    print(f"sm_{built['arch']}: {failures} of {len(built['kernels'])} kernels fail")
    return 1 if failures or not built["kernels"] else 0


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["build", arch, folder]:
            build(int(arch), Path(folder))
        case ["check", folder]:
            sys.exit(check(Path(folder)))
        case _:
            sys.exit(__doc__)
